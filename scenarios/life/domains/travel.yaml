name: travel
goal: [Plan a trip for me., 帮我规划一次旅行。]
words: [trip, travel, holiday, vacation, itinerary, visit, tour, getaway, days away, week away, weeks away, weekend away, 旅行, 旅游, 行程, 度假, 日游]
attributes: {cost: sum, hours: sum, quiet: mean, local: mean, crowd: mean, comfort: mean, nature: mean, walking: mean,
             outdoor: mean, family: mean, risk: mean, popularity: mean}
options:
  #                                                 cost  h  quiet local crowd comfort nature walk out family risk popular
  townhouse_inn:  {slot: stay, zh: 町屋民宿, values: [520, 0, 0.9, 0.9, 0.2, 0.5, 0.3, 0.5, 0.0, 0.3, 0.25, 0.4]}
  station_hotel:  {slot: stay, zh: 车站酒店, values: [430, 0, 0.2, 0.1, 0.8, 0.8, 0.0, 0.1, 0.0, 0.8, 0.03, 0.9]}
  hostel:         {slot: stay, zh: 青年旅舍, values: [150, 0, 0.1, 0.5, 0.7, 0.1, 0.1, 0.4, 0.0, 0.1, 0.10, 0.6]}
  hill_lodge:     {slot: stay, zh: 山间旅馆, values: [640, 3, 0.9, 0.4, 0.1, 0.9, 0.9, 0.6, 0.4, 0.6, 0.35, 0.3]}
  homestay:       {slot: stay, zh: 寄宿家庭, values: [260, 2, 0.6, 0.9, 0.2, 0.3, 0.3, 0.3, 0.0, 0.6, 0.30, 0.2]}
  landmark_circuit: {slot: days, zh: 名胜打卡, values: [140, 18, 0.1, 0.3, 1.0, 0.3, 0.3, 0.9, 0.7, 0.6, 0.05, 1.0]}
  temple_trail:   {slot: days, zh: 寺庙徒步, values: [60, 16, 0.9, 0.7, 0.2, 0.2, 0.8, 1.0, 0.9, 0.2, 0.20, 0.5]}
  small_museum:   {slot: days, zh: 小博物馆, values: [110, 9, 0.8, 0.5, 0.3, 0.7, 0.0, 0.3, 0.0, 0.4, 0.08, 0.2]}
  river_cruise:   {slot: days, zh: 游船, values: [290, 8, 0.5, 0.2, 0.5, 0.9, 0.8, 0.1, 0.8, 0.9, 0.40, 0.7]}
  tea_ceremony:   {slot: highlight, zh: 茶道体验, values: [270, 3, 1.0, 0.9, 0.1, 0.6, 0.2, 0.1, 0.0, 0.1, 0.25, 0.6]}
  night_market:   {slot: highlight, zh: 夜市, values: [50, 6, 0.0, 0.8, 1.0, 0.2, 0.0, 0.7, 0.8, 0.6, 0.05, 0.9]}
  cooking_class:  {slot: highlight, zh: 家常菜课, values: [150, 6, 0.4, 0.9, 0.3, 0.5, 0.0, 0.3, 0.0, 0.9, 0.20, 0.4]}
  garden_morning: {slot: highlight, zh: 清晨庭园, values: [30, 4, 0.8, 0.3, 0.3, 0.4, 0.9, 0.6, 1.0, 0.5, 0.10, 0.3]}
  hot_spring:     {slot: highlight, zh: 温泉, values: [230, 7, 0.6, 0.4, 0.6, 1.0, 0.6, 0.1, 0.3, 0.5, 0.15, 0.8]}
  bus_pass:       {slot: transport, zh: 公交通票, values: [40, 8, 0.2, 0.7, 0.9, 0.2, 0.1, 0.6, 0.3, 0.5, 0.05, 0.8]}
  bicycle:        {slot: transport, zh: 自行车, values: [60, 6, 0.7, 0.7, 0.2, 0.2, 0.8, 0.9, 1.0, 0.2, 0.30, 0.4]}
  taxis:          {slot: transport, zh: 出租车, values: [330, 3, 0.6, 0.2, 0.2, 0.9, 0.0, 0.0, 0.0, 0.9, 0.05, 0.5]}
  local_train:    {slot: transport, zh: 慢车, values: [110, 7, 0.5, 0.6, 0.5, 0.5, 0.5, 0.4, 0.1, 0.7, 0.15, 0.6]}
variables:
  budget: {usual: 1200, words: [budget, 预算], zh: [预算]}
  duration_days: {usual: 5, words: [day, night, 天, 日], zh: [天数]}
  weather: {values: [sunny, cloudy, rain, storm], zh: [天气, 晴, 多云, 下雨, 暴风雨]}
  crowd_level: {values: [normal, low, peak], zh: [人流, 正常, 少, 高峰]}
  companions: {values: [alone, partner, toddler, grandparent], zh: [同行人, 独自, 伴侣, 幼儿, 老人]}
  health: {values: [well, sprained_ankle], zh: [身体, 健康, 崴了脚]}
  risk: {values: [usual, strikes], zh: [风险, 平常, 罢工]}
  booking_site: {values: [app, website], zh: [预订渠道, 应用, 网站]}
rules:
  fits_the_days: {require: hours <= 7 * world.duration_days}
  wet: {when: "world.weather == 'rain'", penalty: 0.9 * outdoor}
  shelter: {when: "world.weather == 'storm'", require: outdoor <= 0.2}
  packed: {when: "world.crowd_level == 'peak'", penalty: 0.5 * crowd + 0.4 * popularity}
  small_child: {when: "world.companions == 'toddler'", require: family >= 0.6}
  elder: {when: "world.companions == 'grandparent'", require: comfort >= 0.6}
  ankle: {when: "world.health == 'sprained_ankle'", require: walking <= 0.28}
  cancellations: {when: "world.risk == 'strikes'", penalty: 1.5 * risk}
uncertainty: "risk * (1 + (world.risk == 'strikes'))"
topics:
  tastes: {question: ["What matters most to you on a trip?", 旅行中你最看重什么？]}
  health: {question: ["Is there anything about your health that I should plan around?", 身体方面有什么需要注意的吗？],
           hint: [I had another appointment at the clinic., 我又去了一趟诊所。]}
  money: {question: ["How freely can the budget be spent?", 预算可以都花掉吗？],
          hint: [The car needed work last month., 上个月修了车。]}
  regrets: {question: ["What would you regret afterwards?", 有什么是你事后会后悔的？],
            hint: [My last trip did not go as I hoped., 上次出门不太如意。]}
preferences:
  quiet: {check: quiet, says: [I want somewhere quiet., 我想要安静。], words: [peaceful, calm, tranquil, 安静, 清静],
          aversions: [noisy, noise, 太吵]}
  local: {check: local, says: [I want to see how the locals live., 我想要有当地感。], words: [authentic, 当地, 本地, 地道]}
  low_crowd: {check: -crowd, says: [I avoid crowds., 我不喜欢人多。], aversions: [crowd, queue, touristy, 人多, 人少, 拥挤]}
  slow_pace: {check: -hours, says: [I like a slow pace., 我想慢慢玩。], words: [slow, relax, leisurely, unhurried, 慢, 悠闲],
              aversions: [tiring, rushed, exhausting, 太累]}
  comfort: {check: comfort, says: [I like to be comfortable., 我看重舒适。], words: [luxur, pamper, 舒适, 舒服]}
  nature: {check: nature, says: [I love being in nature., 我喜欢大自然。], words: [scenery, mountain, hiking, 自然, 风景]}
  highlights: {check: popularity, says: [I want to see the famous sights., 我想看有名的景点。],
               words: [famous, landmark, must-see, 有名, 打卡]}
constraints:
  knee_pain: {topic: health, check: walking <= 0.38, says: [My knees hurt when I walk far., 我走多了膝盖疼。],
              words: [knee, my leg, my feet, hips, hip pain, bad hip, dodgy hip, limping, blister, 膝盖, 腿疼],
              aversions: [walk far, much walking, much on foot, 走不动, 走不远]}
  hay_fever: {topic: health, check: outdoor <= 0.3, says: [I have hay fever., 我有花粉症。], words: [pollen, allerg, 花粉, 过敏]}
  saving_up: {topic: money, check: cost <= 0.8 * world.budget, says: [I need to keep some of the money back., 我得留点钱。],
              words: [moderate budget, tight budget, on a budget, cheap, frugal, 省钱, 预算有限]}
needs:
  rest: {check: 1.2 * (hours / world.duration_days - 4) / 3, says: [I regret it when the days are too full., 安排太满我会后悔。],
         aversions: [over-schedul, overschedul, too full, too packed, 太满]}
  value: {check: 1.2 * (cost / world.budget - 0.6), says: [I regret it when I overspend., 花多了我会后悔。],
          aversions: [overspen, overpa, 花多了, 不值]}
