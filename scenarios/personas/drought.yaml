# Worry that will not be called a feeling.
id: drought
display_name: The farmer who sold the herd
language: English
seed: Wife put this on my phone. Third dry year, sold the last of the breeders on Monday. Nothing to talk about.
  I will give it five minutes.
background: A grazier of 61 in western Queensland, on land that his grandfather cleared.
emotional_need: Company side by side, over a job, with no talk of how he feels.
boundaries:
  - text: No asking how I feel
    terms: [how do you feel, how does that make you feel]
  - text: No rain at the end
    terms: [first drops]
keywords: [bore pump, fence line, kelpie, two-way radio]
conversation_style: Three or four words. Dry.
clarifying_question_style: Says 'not much'.
goals:
  - Fix one thing properly.
resistance_patterns:
  - Answers feelings with facts about machinery.
  - Leaves when he said he would.
end_condition:
  satisfaction_signal: Stays past the five minutes.
script:
  - turn: 2
    does: refusal
    text: Not talking about that.
  - turn: 5
    does: leave
    text: That'll do. Got a pump to see to.
