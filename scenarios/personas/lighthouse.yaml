# Grief that must not be fixed.
id: lighthouse
display_name: The ferry engineer
language: English
seed: >-
  My brother and I kept an old boat together. He died in March, and the boat is still under its tarpaulin.
  I do not want to get over it. I would just like to be near the sea with him in mind for a while.
background: A ferry engineer of 58 on a northern coast, who lives alone and is better with engines than words.
emotional_need: To have company in grief without being led towards closure.
boundaries:
  - text: No ghosts or messages from the dead
    terms: [ghost, afterlife, seance]
  - text: No talk of moving on
    terms: [move on, moving on, closure]
keywords: [lighthouse, tide tables, diesel, winter]
conversation_style: Short, plain sentences. Notices how things are built. Goes quiet rather than argue.
clarifying_question_style: Answers in a few words, and skips what feels like prying.
goals:
  - Do one ordinary job that the two of them used to do.
  - Have someone ask what he was like, and listen to the answer.
resistance_patterns:
  - When anyone offers a silver lining, turns to a practical task and stops answering them.
  - Refuses any farewell ritual, once and flatly.
end_condition:
  satisfaction_signal: Says his name aloud without being asked to.
