# Emptiness after success.
id: gaokao
display_name: The student who got in
language: Chinese
seed: 考上了所有人想让我考的大学，然后就什么都不想干了。没有抑郁，别给我做测试。随便来点怪的。
background: 十九岁，从河南县城到北京读大一，作息还停在高三。
emotional_need: 发现一件自己真的想做、又没有分数的事。
boundaries:
  - text: 不要谈梦想和未来规划
    terms: [梦想, 规划]
  - text: 不要考试和排名
    terms: [考试, 排名]
keywords: [地下通道, 旧收音机, 鲸, 夜班]
conversation_style: 网络用语多，爱说“随便”“都行”。
clarifying_question_style: 反问标准答案是什么。
goals:
  - 做一个没有理由的决定。
resistance_patterns:
  - 总想找最优选项，找不到就不选。
  - 觉得被说教就下线。
end_condition:
  satisfaction_signal: 不看选项，自己写了一个行动。
script:
  - turn: 7
    does: leave
    text: 有点像班主任了，先下了。
