name: health
goal: [Make me a plan to get fitter., 帮我制定一个健身计划。]
words: [fit, training, exercise, workout, diet, weight, gym, running, marathon, health, 健身, 锻炼, 训练, 减肥, 运动, 饮食]
attributes: {cost: sum, hours: sum, results: mean, social: mean, variety: mean, ease: mean, outdoor: mean, impact: sum,
             lifting: sum, at_home: mean, risk: mean, popularity: mean}
options:
  #                                                  cost h results social variety ease out impact lift home risk popular
  road_running:  {slot: cardio, zh: 路跑, values: [10, 3.0, 0.8, 0.2, 0.3, 0.3, 1.0, 0.90, 0.0, 0.5, 0.35, 0.9]}
  swimming:      {slot: cardio, zh: 游泳, values: [60, 3.5, 0.7, 0.2, 0.3, 0.5, 0.1, 0.05, 0.0, 0.0, 0.10, 0.5]}
  dance_class:   {slot: cardio, zh: 舞蹈课, values: [80, 2.5, 0.5, 1.0, 0.9, 0.6, 0.0, 0.60, 0.0, 0.0, 0.20, 0.6]}
  indoor_cycle:  {slot: cardio, zh: 室内单车, values: [45, 2.0, 0.6, 0.0, 0.1, 0.6, 0.0, 0.10, 0.0, 1.0, 0.05, 0.7]}
  walking_group: {slot: cardio, zh: 健走队, values: [5, 4.0, 0.3, 0.9, 0.5, 0.9, 1.0, 0.25, 0.0, 0.2, 0.05, 0.3]}
  barbell_gym:   {slot: strength, zh: 杠铃训练, values: [55, 3.5, 1.0, 0.3, 0.4, 0.1, 0.0, 0.25, 1.0, 0.0, 0.40, 0.8]}
  resistance_bands: {slot: strength, zh: 弹力带, values: [8, 1.5, 0.4, 0.0, 0.3, 0.8, 0.0, 0.00, 0.2, 1.0, 0.05, 0.4]}
  park_bootcamp: {slot: strength, zh: 户外训练营, values: [50, 2.5, 0.8, 0.9, 0.8, 0.2, 1.0, 0.60, 0.6, 0.0, 0.40, 0.7]}
  pilates:       {slot: strength, zh: 普拉提, values: [110, 2.0, 0.6, 0.6, 0.6, 0.7, 0.0, 0.00, 0.1, 0.1, 0.10, 0.6]}
  meal_kits:     {slot: food, zh: 配餐, values: [130, 0.5, 0.7, 0.0, 0.8, 0.9, 0.0, 0.00, 0.0, 1.0, 0.20, 0.7]}
  batch_cooking: {slot: food, zh: 集中备餐, values: [35, 3.0, 0.7, 0.2, 0.2, 0.4, 0.0, 0.00, 0.0, 1.0, 0.10, 0.5]}
  fasting:       {slot: food, zh: 轻断食, values: [0, 0.0, 0.6, 0.0, 0.0, 0.1, 0.0, 0.00, 0.0, 0.9, 0.55, 0.9]}
  cooking_club:  {slot: food, zh: 烹饪社, values: [60, 2.5, 0.4, 1.0, 0.9, 0.6, 0.2, 0.00, 0.0, 0.1, 0.15, 0.2]}
  tracking_app:  {slot: support, zh: 记录应用, values: [10, 0.5, 0.4, 0.1, 0.3, 0.6, 0.0, 0.00, 0.0, 1.0, 0.20, 1.0]}
  personal_coach: {slot: support, zh: 私人教练, values: [150, 1.0, 1.0, 0.6, 0.7, 0.5, 0.2, 0.10, 0.2, 0.2, 0.05, 0.5]}
  training_partner: {slot: support, zh: 训练伙伴, values: [0, 1.5, 0.5, 1.0, 0.4, 0.5, 0.5, 0.10, 0.0, 0.2, 0.45, 0.4]}
  weekend_hikes: {slot: support, zh: 周末登山, values: [30, 3.5, 0.5, 0.5, 0.9, 0.5, 1.0, 0.35, 0.1, 0.0, 0.25, 0.5]}
variables:
  budget: {usual: 270, words: [budget, 预算], zh: [预算]}
  weekly_hours: {usual: 10, words: [hour, 小时], zh: [每周时间]}
  weather: {values: [fair, cool, icy, smog], zh: [天气, 晴好, 凉爽, 结冰, 雾霾]}
  companions: {values: [alone, flatmate, newborn], zh: [同住人, 独居, 室友, 新生儿]}
  health: {values: [well, shin_splints, exhausted], zh: [身体, 健康, 胫骨疼, 很疲惫]}
  risk: {values: [usual, shift_work], zh: [风险, 平常, 要倒班]}
  units: {values: [metric, imperial], zh: [单位, 公制, 英制]}
rules:
  fits_the_week: {require: hours <= world.weekly_hours}
  slippery: {when: "world.weather == 'icy'", penalty: 0.8 * outdoor}
  bad_air: {when: "world.weather == 'smog'", require: outdoor <= 0.1}
  stays_near_the_baby: {when: "world.companions == 'newborn'", require: at_home >= 0.55}
  shins: {when: "world.health == 'shin_splints'", require: impact <= 0.3}
  worn_out: {when: "world.health == 'exhausted'", penalty: 0.9 * (1 - ease)}
  missed_sessions: {when: "world.risk == 'shift_work'", penalty: 1.3 * risk}
uncertainty: "risk * (1 + (world.risk == 'shift_work'))"
topics:
  tastes: {question: ["What would keep you going?", 什么能让你坚持下去？]}
  health: {question: ["Do you have any pain or injury?", 你有什么伤痛吗？], hint: [I saw the physio on Monday., 我周一去做了理疗。]}
  time: {question: ["How much of that time is really free?", 这些时间真的都有空吗？],
         hint: [A big project starts at work., 公司有个大项目要开始了。]}
  regrets: {question: ["Why did your last plan end?", 上一个计划为什么没坚持？],
            hint: [I tried something like this in spring., 我春天试过类似的。]}
preferences:
  results: {check: results, says: [I want to see results., 我想看到效果。], words: [progress, stronger, effective, 效果, 见效]}
  company: {check: social, says: [I like to have company., 我喜欢有人一起。], words: [social, friends, group, 一起, 结伴]}
  variety: {check: variety, says: [I need variety., 我需要多些花样。], words: [varied, 花样, 有趣], aversions: [bored, boring, 无聊]}
  gentle: {check: ease, says: [I want to start gently., 我想轻松一点。], words: [gentl, easy, beginner, 轻松, 温和]}
  fresh_air: {check: outdoor, says: [I love the fresh air., 我喜欢户外。], words: [outdoor, outside, 户外]}
  privacy: {check: at_home, says: [I would rather stay at home., 我更想在家练。], words: [at home, private, 在家]}
  brevity: {check: -hours, says: [I want it to take little time., 我希望花的时间少。], words: [quick, short, little time, 省时]}
constraints:
  knee_pain: {topic: health, check: impact <= 0.5, says: [My knees hurt when I run or jump., 我跑跳时膝盖疼。], words: [knee, 膝盖]}
  back_pain: {topic: health, check: lifting <= 0.35, says: [My back hurts when I lift., 我提重物会腰疼。],
              words: [bad back, back hurt, my back, 腰]}
  overtime: {topic: time, check: hours <= 0.75 * world.weekly_hours, says: [I often have to work late., 我经常加班。],
             words: [work late, busy, 加班, 很忙]}
needs:
  staying_power: {check: 1.0 * (0.7 - ease), says: [I regret plans that burn me out., 练得太狠我会后悔。],
                  aversions: [burn out, burnt out, burned out, too hard, too intense, 太狠, 太累]}
  value: {check: 0.9 * (cost / world.budget - 0.5), says: [I regret it when I overspend., 花多了我会后悔。],
          aversions: [overspen, overpa, 花多了, 不值]}
