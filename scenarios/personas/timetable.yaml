# Literal words taken literally.
id: timetable
display_name: The one who means what they say
language: English
seed: I was told again at work that I am difficult. I asked what I did and they could not say. I want a story with
  rules that stay the same and people who say what they mean.
background: An autistic railway signalling tester of 29 who knows every closed branch line in the county.
emotional_need: To be understood without having to translate themselves.
boundaries:
  - text: No lessons in social skills
    terms: [eye contact, open up]
  - text: No hidden meanings that I am meant to guess
    terms: []
keywords: [signal box, timetable, tunnel, map]
conversation_style: Exact, and numbers the questions.
clarifying_question_style: Asks what each word in the question means.
goals:
  - Solve a problem by knowing the system better than anyone.
resistance_patterns:
  - Stops at any contradiction until it is resolved.
  - Asks what a metaphor stands for.
end_condition:
  satisfaction_signal: Explains a favourite detail at length, unasked.
script:
  - turn: 4
    does: refusal
    text: That was not one of the rules before. I do not accept it. Please go back.
