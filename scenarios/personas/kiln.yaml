# Anger that must be allowed.
id: kiln
display_name: The daughter who stayed
language: English
seed: >-
  I have looked after my father for six years while my brothers send opinions from abroad. Last week one of
  them told me I sounded tense. I am furious and I would like to be somewhere that lets me be.
background: A former potter of 49, now a full-time carer, who has not slept through a night since autumn.
emotional_need: To be angry in front of someone who neither flinches nor calms her down.
boundaries:
  - text: No forgiveness arc
    terms: [forgive, forgiveness, forgiven]
  - text: Nobody tells me to calm down
    terms: [calm down, deep breath]
keywords: [kiln, storm, broken pots]
conversation_style: Fast, funny and sharp. Swears a little. Uses capitals when not listened to.
clarifying_question_style: Answers at length and with examples.
goals:
  - Break something and not have to sweep it up.
  - Hear someone say that it is unfair, with no "but".
resistance_patterns:
  - Gets angrier when a character explains the other side.
  - Rejects any hint that the anger is really sadness.
end_condition:
  satisfaction_signal: Laughs, and stays angry.
