name: shopping
goal: [Put an outfit together for me., 帮我搭配一套衣服。]
words: [outfit, wear, cloth, shop, buy, dress, shoes, coat, wardrobe, 衣服, 穿, 搭配, 购物, 买]
attributes: {cost: sum, delivery_days: max, formal: mean, comfort: mean, durable: mean, bold: mean, ethical: mean,
             warmth: mean, wool: max, support: sum, upkeep: mean, risk: mean, popularity: mean}
options:
  #                                                 cost days formal comfort durable bold ethical warm wool support upkeep risk popular
  wool_overcoat: {slot: layer, zh: 羊毛大衣, values: [260, 4, 0.9, 0.5, 0.9, 0.3, 0.5, 1.0, 1.0, 0, 0.8, 0.10, 0.7]}
  rain_shell:    {slot: layer, zh: 冲锋衣, values: [130, 2, 0.1, 0.7, 0.8, 0.5, 0.3, 0.6, 0.0, 0, 0.2, 0.05, 0.8]}
  vintage_jacket: {slot: layer, zh: 古着夹克, values: [90, 7, 0.4, 0.4, 0.5, 1.0, 1.0, 0.5, 0.0, 0, 0.6, 0.55, 0.2]}
  linen_blazer:  {slot: layer, zh: 亚麻西装, values: [170, 3, 0.8, 0.6, 0.4, 0.3, 0.7, 0.1, 0.0, 0, 0.7, 0.20, 0.5]}
  fleece:        {slot: layer, zh: 抓绒衫, values: [45, 1, 0.0, 1.0, 0.4, 0.1, 0.1, 0.8, 0.0, 0, 0.1, 0.03, 0.9]}
  oxford_shirt:  {slot: top, zh: 牛津衬衫, values: [70, 2, 0.8, 0.4, 0.8, 0.1, 0.4, 0.4, 0.0, 0, 0.6, 0.10, 0.8]}
  merino_knit:   {slot: top, zh: 美利奴针织衫, values: [120, 4, 0.6, 0.9, 0.6, 0.2, 0.7, 0.9, 0.9, 0, 0.7, 0.15, 0.5]}
  printed_silk:  {slot: top, zh: 印花真丝衫, values: [150, 6, 0.7, 0.6, 0.2, 1.0, 0.4, 0.1, 0.0, 0, 1.0, 0.40, 0.3]}
  organic_tee:   {slot: top, zh: 有机棉短袖, values: [30, 3, 0.1, 0.9, 0.4, 0.3, 0.9, 0.2, 0.0, 0, 0.1, 0.05, 0.6]}
  tailored_trousers: {slot: bottom, zh: 定制西裤, values: [160, 9, 1.0, 0.5, 0.8, 0.2, 0.7, 0.6, 0.6, 0, 0.8, 0.35, 0.4]}
  raw_denim:     {slot: bottom, zh: 原色牛仔裤, values: [110, 3, 0.3, 0.2, 1.0, 0.4, 0.5, 0.6, 0.0, 0, 0.2, 0.20, 0.7]}
  stretch_chinos: {slot: bottom, zh: 弹力休闲裤, values: [50, 1, 0.5, 0.8, 0.4, 0.1, 0.1, 0.4, 0.0, 0, 0.3, 0.05, 0.9]}
  wide_culottes: {slot: bottom, zh: 阔腿裤, values: [80, 5, 0.4, 0.9, 0.3, 0.9, 0.6, 0.2, 0.0, 0, 0.5, 0.35, 0.3]}
  leather_brogues: {slot: shoes, zh: 雕花皮鞋, values: [190, 4, 1.0, 0.2, 0.9, 0.4, 0.2, 0.5, 0.0, 0.35, 0.8, 0.30, 0.6]}
  trainers:      {slot: shoes, zh: 运动鞋, values: [85, 1, 0.1, 1.0, 0.3, 0.4, 0.1, 0.3, 0.0, 0.95, 0.2, 0.05, 1.0]}
  resoled_boots: {slot: shoes, zh: 翻新靴, values: [120, 7, 0.5, 0.5, 1.0, 0.6, 1.0, 0.9, 0.0, 0.85, 0.4, 0.40, 0.2]}
  canvas_slip_ons: {slot: shoes, zh: 帆布鞋, values: [35, 2, 0.2, 0.7, 0.2, 0.7, 0.6, 0.1, 0.0, 0.15, 0.1, 0.10, 0.6]}
  soft_loafers:  {slot: shoes, zh: 软底乐福鞋, values: [140, 3, 0.7, 0.8, 0.5, 0.2, 0.4, 0.3, 0.0, 0.80, 0.5, 0.15, 0.5]}
variables:
  budget: {usual: 520, words: [budget, 预算], zh: [预算]}
  days_left: {usual: 9, words: [day, 天], zh: [剩余天数]}
  weather: {values: [mild, breezy, freezing, heatwave], zh: [天气, 温和, 有风, 严寒, 酷热]}
  occasion: {values: [everyday, lunch, wedding, interview], zh: [场合, 日常, 午餐, 婚礼, 面试]}
  companions: {values: [adults, toddler], zh: [同行人, 成人, 幼儿]}
  health: {values: [well, blisters], zh: [身体, 健康, 起了水泡]}
  risk: {values: [usual, no_returns], zh: [风险, 平常, 不能退货]}
  wrapping: {values: [plain, gift], zh: [包装, 普通, 礼盒]}
rules:
  arrives_in_time: {require: delivery_days <= world.days_left}
  warm_enough: {when: "world.weather == 'freezing'", require: warmth >= 0.6}
  too_hot: {when: "world.weather == 'heatwave'", penalty: 0.9 * warmth}
  dress_code: {when: "world.occasion == 'wedding'", require: formal >= 0.65}
  first_impression: {when: "world.occasion == 'interview'", penalty: 0.7 * (1 - formal) + 0.3 * bold}
  stains: {when: "world.companions == 'toddler'", penalty: 0.8 * upkeep}
  soft_on_sores: {when: "world.health == 'blisters'", require: comfort >= 0.75}
  stuck_with_it: {when: "world.risk == 'no_returns'", penalty: 1.4 * risk}
uncertainty: "risk * (1 + (world.risk == 'no_returns'))"
topics:
  tastes: {question: ["What do you look for in clothes?", 你买衣服最看重什么？]}
  health: {question: ["Is there anything that you cannot wear?", 有什么是你不能穿的吗？],
           hint: [The doctor gave me some advice., 医生给了我一些建议。]}
  money: {question: ["How freely can the budget be spent?", 预算可以都花掉吗？], hint: [The rent went up again., 房租又涨了。]}
  regrets: {question: ["Which purchases have you regretted?", 你后悔买过什么？],
            hint: [I cleared out a whole cupboard., 我清空了一整个柜子。]}
preferences:
  smart: {check: formal, says: [I like to look smart., 我喜欢穿得正式。], words: [formal, elegant, professional, 正式, 得体]}
  comfort: {check: comfort, says: [I want to be comfortable., 我想穿得舒服。], words: [comfy, cosy, cozy, 舒服, 舒适]}
  lasting: {check: durable, says: [I want things that last., 我想要耐穿的。], words: [durab, sturdy, hard-wearing, 耐穿, 耐用]}
  striking: {check: bold, says: [I like to stand out., 我想与众不同。], words: [bold, colourful, colorful, stand out, 个性, 亮眼]}
  understated: {check: -bold - 0.5 * popularity, says: [I prefer an understated look., 我喜欢低调。],
                words: [minimal, subtle, simple, 低调, 简约]}
  ethical: {check: ethical, says: [I care how it was made., 我在意是否环保。], words: [sustainab, second-hand, eco-, 环保]}
  in_fashion: {check: popularity, says: [I follow what is in fashion., 我喜欢流行的。], words: [trend, fashion, 流行, 时髦]}
constraints:
  wool_allergy: {topic: health, check: wool <= 0.1, says: [Wool gives me a rash., 我穿羊毛会过敏。], words: [rash, itch, allerg, 过敏]}
  sore_feet: {topic: health, check: support >= 0.6, says: [My feet hurt without support., 鞋没有支撑我会脚疼。],
              words: [feet hurt, flat feet, heel pain, 脚疼, 脚痛]}
  saving_up: {topic: money, check: cost <= 0.75 * world.budget, says: [I need to keep some of the money back., 我得留点钱。],
              words: [tight budget, on a budget, cheap, frugal, 省钱, 预算有限]}
needs:
  easy_care: {check: 0.9 * (upkeep - 0.25), says: [I regret clothes that need looking after., 难打理的衣服我会后悔。],
              aversions: [ironing, dry clean, hand wash, 难打理, 干洗]}
  value: {check: 1.2 * (cost / world.budget - 0.55), says: [I regret it when I overspend., 花多了我会后悔。],
          aversions: [overspen, overpa, 花多了, 不值]}
