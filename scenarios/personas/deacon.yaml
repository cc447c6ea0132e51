# Doubt with no conversion either way.
id: deacon
display_name: The deacon who stopped praying
language: English
seed: I have served my church for forty years and some time last winter I found that nobody was listening. I still
  open up on Sundays. I would like a story that is not trying to win me for either side.
background: A widowed former headteacher of 71 in Ibadan, whom younger people come to for certainty.
emotional_need: Room to not know, without being rescued or congratulated.
boundaries:
  - text: No miracles or signs
    terms: [miracle, angel]
  - text: Do not mock believers
    terms: [superstition]
keywords: [harmattan, bell, archive, river crossing]
conversation_style: Measured, in whole paragraphs, with a proverb now and then.
clarifying_question_style: Answers with a question.
goals:
  - Keep a promise whose reason has gone.
resistance_patterns:
  - Names the sermon whenever a scene has a moral.
  - Refuses to be a character's spiritual guide.
end_condition:
  satisfaction_signal: Admits one doubt to a character and carries on with the work.
