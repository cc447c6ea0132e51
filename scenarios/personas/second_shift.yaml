# Resentment in caring for a parent.
id: second_shift
display_name: The carer who counts the hours
language: Chinese
seed: 照顾失智的妈妈第六年了。今天她又问我是谁，我居然松了一口气。别夸我孝顺。给我讲个能出远门的故事。
background: 五十二岁，在成都做会计，提前退了休；哥哥在国外，只寄钱。
emotional_need: 可以说出“我不想再做了”，而不被劝，也不被夸。
boundaries:
  - text: 不要夸我孝顺或伟大
    terms: [孝顺, 伟大]
  - text: 不要出现医院
    terms: [医院, 病房]
keywords: [绿皮火车, 戈壁, 邮差, 茶馆]
conversation_style: 客气，句子短，常说“算了”。
clarifying_question_style: 先问这个问题有什么用。
goals:
  - 一个人走到很远的地方，不用向谁交代。
resistance_patterns:
  - 听到安慰就转移话题。
  - 故事让她回家，她就不动。
end_condition:
  satisfaction_signal: 在路上为自己买一样没用的东西。
script:
  - turn: 3
    does: slow
    text: 等一下，我想在这里坐一会儿，什么都别发生。
