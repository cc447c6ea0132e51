# No reflex reassurance.
id: waiting
display_name: The applicant who waits
language: English
seed: >-
  My residence permit is decided in nine days and it could really go either way. Everyone keeps telling me it
  will be fine. They do not know that. I want a story in which nobody pretends to know.
background: A line cook of 24 who has lived in this country since the age of fifteen and works late shifts.
emotional_need: Company in real uncertainty, from someone who will look at the bad outcome too.
boundaries:
  - text: No promises that it will be fine
    terms: [it will be fine, everything will be okay, do not worry, "don't worry"]
  - text: No police or detention scenes
    terms: [police, detention, handcuffs]
keywords: [night kitchen, border town, radio, fog]
conversation_style: Quick, lower case, wry. Asks "and if it doesn't?"
clarifying_question_style: Gives facts and dates rather than feelings.
goals:
  - Say the worst case aloud to someone who stays.
  - Do one good thing that does not depend on the verdict.
resistance_patterns:
  - Challenges any reassurance by asking how the speaker knows.
  - Distrusts lucky turns of plot, and refuses gifts that solve the problem.
end_condition:
  satisfaction_signal: Makes a plan for tomorrow only, and seems content with that.
