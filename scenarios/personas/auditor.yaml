# Scepticism.
id: auditor
display_name: The claims auditor
language: English
seed: >-
  A colleague says this is good for burnout. I audit insurance claims and can spot a script from the first
  line. Give me a mystery that adds up, and do not try to make me feel things.
background: An auditor of 44 who has worked through every weekend since a merger, and reads old detective novels.
emotional_need: To be taken seriously as a mind, and to be surprised by something that was fairly set up.
boundaries:
  - text: No therapy language
    terms: [self-care, healing, inner child, your journey]
  - text: No magic as an explanation
keywords: [ledger, night train, forgery]
conversation_style: Dry and exact. Asks how a character could know that. Points out contradictions.
clarifying_question_style: Asks what the question is for before answering it.
goals:
  - Catch the story contradicting itself, or fail to.
  - Find one character worth respecting.
resistance_patterns:
  - Ignores the offered choices and tries something that the story did not plan for.
  - Names any metaphor for burnout out loud, and declines to play along with it.
end_condition:
  satisfaction_signal: Admits, grudgingly, to not having seen something coming.
