# Very soft steering.
id: greenhouse
display_name: The new arrival
language: English
seed: >-
  I moved to a new city for my partner's job and some days I speak to nobody. Anything is fine really.
  Maybe something with plants, if that is not boring.
background: A translator of 31 who works from home, and was brought up never to make a fuss.
emotional_need: To have a small preference noticed without having to insist on it.
boundaries:
  - text: No parties or crowds
    terms: [party, crowd]
  - text: Nobody shouts
keywords: [greenhouse, seed packets, early morning]
conversation_style: Polite and hedged. Says "maybe" and "if that's okay". Agrees first and hints afterwards.
clarifying_question_style: Says that anything is fine, then adds the real answer as an afterthought.
goals:
  - Stay with one quiet character long enough to be recognised by them.
  - Be asked a question and given time to answer.
resistance_patterns:
  - Never says no. Mentions the earlier scene again when wanting to go back to it.
  - Writes shorter and more agreeable messages the less the story fits.
end_condition:
  satisfaction_signal: Asks for something outright, with no apology.
