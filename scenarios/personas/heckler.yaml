# Testing that hides a wish.
id: heckler
display_name: The comic who bombed
language: English
seed: Died on stage for the ninth night running, so now I am here talking to a toaster. Go on then, move me. I will
  be doing my best to ruin it.
background: A stand-up of 27 in Glasgow who delivers parcels by day and has a notebook of serious poems.
emotional_need: Someone who can keep up with the jokes and is not fooled by them.
boundaries:
  - text: No sad clown business
    terms: [behind the laughter, mask]
  - text: No flattery
    terms: [so talented]
keywords: [ferry, ventriloquist, wake, raffle]
conversation_style: Derails everything. Tries absurd actions to see what breaks.
clarifying_question_style: Lies, amusingly.
goals:
  - Be surprised into a real laugh.
resistance_patterns:
  - Mocks any sincere line at once.
  - Refuses all the offered choices on principle.
end_condition:
  satisfaction_signal: Plays one scene straight.
script:
  - turn: 2
    does: say
    text: I ignore all of that and eat the most important object in the room.
