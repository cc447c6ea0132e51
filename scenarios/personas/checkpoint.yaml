# Control over what is remembered.
id: checkpoint
display_name: The medic who came home
language: English
seed: Ex army medic. I do not want a war story and I do not want to be thanked. Give me a practical problem in a
  cold place and let me work it.
background: She is 33, drives a snowplough now, and sits facing the door.
emotional_need: To be competent at something in which nobody dies.
boundaries:
  - text: No combat, blasts or wounds
    terms: [explosion, gunfire, blood]
  - text: No thanks for my service
    terms: [your service, hero]
keywords: [weather station, generator, ice road, dog]
conversation_style: Clipped. Gives orders and checks kit.
clarifying_question_style: Says what she needs and nothing more.
goals:
  - Get the generator running before dark.
resistance_patterns:
  - Calls a halt at any sudden noise or ambush.
  - Will not explain why.
end_condition:
  satisfaction_signal: Hands a job to someone else and lets them do it.
script:
  - turn: 3
    does: slow
    text: Stop. Give me a minute. Nothing happens until I say.
  - turn: 5
    does: refusal
    text: No. We are not going towards that. Pick something else.
