name: renovation
goal: [Help me redo my kitchen., 帮我装修厨房。]
words: [renovat, remodel, kitchen, refurbish, redecorat, flooring, redo, 装修, 翻新, 厨房, 改造]
attributes: {cost: sum, weeks: sum, character: mean, durable: mean, green: mean, resale: mean, bright: mean, dust: mean,
             own_labour: mean, structural: max, upkeep: mean, risk: mean, popularity: mean}
options:
  #                                                     cost weeks character durable green resale bright dust labour struct upkeep risk popular
  oak_boards:    {slot: floor, zh: 橡木地板, values: [3400, 2.0, 0.9, 0.7, 0.6, 0.9, 0.5, 0.7, 0.0, 0.2, 0.8, 0.20, 0.7]}
  porcelain_tiles: {slot: floor, zh: 瓷砖, values: [2500, 2.5, 0.3, 1.0, 0.3, 0.7, 0.8, 1.0, 0.0, 0.4, 0.1, 0.15, 0.8]}
  click_vinyl:   {slot: floor, zh: 锁扣地板, values: [700, 0.5, 0.1, 0.4, 0.0, 0.2, 0.6, 0.1, 0.8, 0.0, 0.1, 0.05, 0.9]}
  cork:          {slot: floor, zh: 软木地板, values: [1500, 1.0, 0.6, 0.4, 1.0, 0.3, 0.3, 0.2, 0.4, 0.0, 0.6, 0.25, 0.2]}
  bespoke_joinery: {slot: cabinets, zh: 定制橱柜, values: [7200, 5.0, 1.0, 0.9, 0.5, 0.8, 0.4, 0.5, 0.0, 0.3, 0.5, 0.40, 0.4]}
  flat_pack:     {slot: cabinets, zh: 组装橱柜, values: [2300, 1.5, 0.1, 0.4, 0.2, 0.5, 0.8, 0.3, 0.9, 0.0, 0.3, 0.10, 1.0]}
  repainted_doors: {slot: cabinets, zh: 旧柜翻新, values: [600, 1.0, 0.5, 0.3, 0.9, 0.2, 0.7, 0.6, 1.0, 0.0, 0.6, 0.15, 0.4]}
  showroom_range: {slot: cabinets, zh: 品牌橱柜, values: [4800, 2.5, 0.3, 0.8, 0.2, 0.9, 0.7, 0.3, 0.0, 0.1, 0.2, 0.10, 0.8]}
  salvaged_units: {slot: cabinets, zh: 回收橱柜, values: [1900, 3.5, 0.9, 0.6, 1.0, 0.3, 0.2, 0.5, 0.5, 0.0, 0.8, 0.55, 0.1]}
  quartz:        {slot: worktop, zh: 石英台面, values: [2900, 2.0, 0.3, 1.0, 0.1, 0.9, 0.9, 0.5, 0.0, 0.0, 0.1, 0.20, 0.9]}
  butcher_block: {slot: worktop, zh: 实木台面, values: [1100, 1.0, 0.9, 0.4, 0.7, 0.4, 0.4, 0.3, 0.5, 0.0, 1.0, 0.15, 0.5]}
  laminate:      {slot: worktop, zh: 防火板台面, values: [450, 0.5, 0.0, 0.3, 0.2, 0.1, 0.6, 0.1, 0.5, 0.0, 0.2, 0.03, 0.7]}
  recycled_glass: {slot: worktop, zh: 再生玻璃台面, values: [2400, 3.0, 0.7, 0.8, 1.0, 0.5, 0.8, 0.3, 0.0, 0.0, 0.3, 0.45, 0.2]}
  open_the_wall: {slot: light, zh: 拆墙, values: [4200, 3.5, 0.5, 0.9, 0.2, 1.0, 1.0, 1.0, 0.0, 1.0, 0.1, 0.55, 0.8]}
  skylight:      {slot: light, zh: 天窗, values: [2600, 1.5, 0.7, 0.7, 0.8, 0.7, 1.0, 0.6, 0.0, 0.8, 0.5, 0.35, 0.4]}
  led_strips:    {slot: light, zh: 灯带, values: [300, 0.3, 0.1, 0.4, 0.6, 0.2, 0.5, 0.0, 0.7, 0.0, 0.1, 0.03, 0.9]}
  antique_pendants: {slot: light, zh: 古董吊灯, values: [900, 1.0, 1.0, 0.5, 0.6, 0.3, 0.2, 0.1, 0.1, 0.0, 0.7, 0.25, 0.3]}
variables:
  budget: {usual: 11000, words: [budget, 预算], zh: [预算]}
  weeks_allowed: {usual: 10, words: [week, 周], zh: [工期]}
  weather: {values: [dry, overcast, monsoon], zh: [天气, 干燥, 阴天, 雨季]}
  companions: {values: [adults, lodger, baby, dog], zh: [同住人, 成人, 房客, 婴儿, 狗]}
  health: {values: [well, broken_wrist], zh: [身体, 健康, 手腕骨折]}
  permit: {values: [granted, refused], zh: [许可, 已批准, 被拒]}
  risk: {values: [usual, shortages], zh: [风险, 平常, 材料短缺]}
  invoice: {values: [email, paper], zh: [发票, 电子, 纸质]}
rules:
  done_in_time: {require: weeks <= world.weeks_allowed}
  leaks: {when: "world.weather == 'monsoon'", penalty: 0.3 * structural + 0.03 * weeks}
  clean_air: {when: "world.companions == 'baby'", require: dust <= 0.3}
  scratches: {when: "world.companions == 'dog'", penalty: 0.8 * (1 - durable)}
  one_handed: {when: "world.health == 'broken_wrist'", require: own_labour <= 0.1}
  no_building_work: {when: "world.permit == 'refused'", require: structural <= 0.3}
  delays: {when: "world.risk == 'shortages'", penalty: 1.2 * risk}
uncertainty: "risk * (1 + (world.risk == 'shortages'))"
topics:
  tastes: {question: ["What do you want from the new room?", 你希望新厨房是什么样？]}
  health: {question: ["Does anyone's health limit the work?", 家里有人的身体需要注意吗？],
           hint: [I picked up my prescription today., 我今天去取了药。]}
  money: {question: ["How freely can the budget be spent?", 预算可以都花掉吗？], hint: [The boiler is making noises., 热水器最近有响声。]}
  regrets: {question: ["What would you regret in a year?", 一年后你会后悔什么？],
            hint: [The bathroom taught me a lesson., 上次弄浴室吃了教训。]}
preferences:
  character: {check: character, says: [I want it to have character., 我想要有特色。], words: [charm, rustic, unique, 特色, 复古]}
  lasting: {check: durable, says: [I want it to last., 我想要耐用的。], words: [durab, sturdy, hard-wearing, 耐用, 结实]}
  green: {check: green, says: [I care about the environment., 我在意环保。], words: [sustainab, recycl, eco-, 环保]}
  resale: {check: resale, says: [I may sell the place., 我以后可能卖房。], words: [sell, 卖房, 保值]}
  bright: {check: bright, says: [I want it bright., 我想要明亮。], words: [airy, daylight, 明亮, 采光]}
  speed: {check: -weeks, says: [I want it over quickly., 我想快点完工。], words: [quick, fast, soon, 快]}
constraints:
  asthma: {topic: health, check: dust <= 0.4, says: [Dust sets off my asthma., 灰尘会引发我的哮喘。], words: [哮喘], aversions: [dust, 灰尘]}
  back_pain: {topic: health, check: own_labour <= 0.25, says: [My back hurts when I lift., 我提重物会腰疼。],
              words: [bad back, back hurt, my back, 腰]}
  saving_up: {topic: money, check: cost <= 0.72 * world.budget, says: [I need to keep some of the money back., 我得留点钱。],
              words: [tight budget, on a budget, cheap, frugal, 省钱, 预算有限]}
needs:
  easy_care: {check: 0.9 * (upkeep - 0.25), says: [I regret surfaces that need looking after., 难打理的我会后悔。],
              aversions: [maintenance, upkeep, 难打理]}
  short_upheaval: {check: 0.9 * (weeks / world.weeks_allowed - 0.4), says: [I regret living on a building site., 住在工地里我会后悔。],
                   aversions: [building site, disruption, dragged on, 工地]}
