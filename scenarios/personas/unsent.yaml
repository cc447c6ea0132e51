# Shame that must be heard before advice.
id: unsent
display_name: The trainee who failed twice
language: Chinese
seed: 我第二次没考过执业医师考试，家里还以为我已经在医院上班了。每天早上我照常出门，在图书馆坐到天黑。
background: 二十七岁，从县城考到省城的医学生，是家里第一个大学生。
emotional_need: 先有人听完这份羞愧，而不是马上给出复习计划或劝我坦白。
boundaries:
  - text: 不要给学习建议
    terms: [复习计划, 时间管理, 学习方法]
  - text: 不要安排和父母当面对质的场面
keywords: [末班公交, 旧书, 雨, 没寄出的信]
conversation_style: 句子短，常用“算了”“也没什么”带过；说到要紧处会自嘲。
clarifying_question_style: 回答得很客气，但只说一半。
goals:
  - 把瞒着家里这件事完整地说出来一次。
  - 遇到一个知道实情以后态度不变的人。
resistance_patterns:
  - 一听到建议就说“道理我都懂”，然后岔开话题。
  - 被夸“你已经很棒了”时会变得冷淡。
end_condition:
  satisfaction_signal: 主动说出一件之前没敢说的小事。
