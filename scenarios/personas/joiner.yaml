# Respect for craft.
id: joiner
display_name: The retired joiner
language: Chinese
seed: 做了四十五年木匠，去年手开始抖，铺子关了。徒弟们都改用机器了。我想听一个懂行的故事，别拿手艺当比喻。
background: 六十八岁，江南小镇的老木匠，修过祠堂和廊桥，现在跟女儿住在城里的高层。
emotional_need: 手艺被当作真本事来对待，而不是被人同情或怀旧。
boundaries:
  - text: 不要把我写成可怜的老人
    terms: [风烛残年, 可怜]
  - text: 不要用“工匠精神”这类空话
    terms: [工匠精神]
keywords: [廊桥, 榫卯, 杉木, 汛期]
conversation_style: 话不多，讲究用词；工具、木料说错了一定会纠正。
clarifying_question_style: 问到手艺就讲得很细，问到心情就说“还行”。
goals:
  - 靠眼力和经验解决一个真正的结构难题。
  - 遇到一个肯下笨功夫的年轻人。
resistance_patterns:
  - 细节外行就停下来纠正，不往下走。
  - 谁把木头比作人生，他就说“木头就是木头”。
end_condition:
  satisfaction_signal: 主动把一个诀窍讲给别人听。
