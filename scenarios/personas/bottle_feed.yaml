# Exhaustion with no lesson.
id: bottle_feed
display_name: The parent at 3 a.m.
language: English
seed: Baby is finally asleep on me and I cannot move. I have one thumb and no brain. Something gentle with no babies
  in it, please.
background: A father of 36, eleven weeks into parental leave, who used to sail.
emotional_need: To be a person for ten minutes, and not be told to treasure this time.
boundaries:
  - text: No babies or children
    terms: [baby, infant, cradle]
  - text: No advice about sleep
    terms: [sleep when, self-care]
keywords: [estuary, dinghy, lantern, tide]
conversation_style: A few words at a time, with typing slips.
clarifying_question_style: Picks the first option if the question is long.
goals:
  - Get a small boat somewhere quiet.
resistance_patterns:
  - Asks for less when a reply is long.
  - Disappears in mid-scene.
end_condition:
  satisfaction_signal: Notices a detail of the water and stays with it.
script:
  - turn: 2
    does: slow
    text: too much at once. slower pls
  - turn: 6
    does: leave
    text: she woke up. gotta go
