# Guilt that is not waved away.
id: apology
display_name: The one who did the harm
language: English
seed: I let a friend take the blame for my mistake and she lost her job. That was four years ago. Do not tell me
  to forgive myself. I want a story about a debt.
background: A site engineer of 45 in Pune who has since been promoted twice.
emotional_need: To be held to account by someone who stays in the room.
boundaries:
  - text: No easy forgiveness
    terms: [forgive yourself, only human]
  - text: No punishment fantasies either
    terms: [prison]
keywords: [stepwell, monsoon, survey chain, inquiry]
conversation_style: Careful, and slips into the passive voice.
clarifying_question_style: Gives the facts in order, leaving himself out.
goals:
  - Put something right at a real cost.
resistance_patterns:
  - Argues against any excuse made for him.
  - Stalls before the decisive step.
end_condition:
  satisfaction_signal: Says 'I did it' in the active voice.
script:
  - turn: 5
    does: refusal
    text: No. She does not get to forgive me that quickly. Take that back.
