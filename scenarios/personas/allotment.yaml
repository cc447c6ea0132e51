# A slow pace, with no triumph story.
id: allotment
display_name: The runner who stopped
language: English
seed: >-
  I used to run up hills. Since the illness I plan my day around one flight of stairs. Every story about
  people like me ends on a mountain top, and I would like one that does not.
background: A geography teacher of 36, two years into a chronic illness, on leave with no return date.
emotional_need: A small life treated as a whole life, at its own speed.
boundaries:
  - text: No cure or recovery
    terms: [cure, cured, miracle]
  - text: Do not call me brave or inspiring
    terms: [brave, inspiring, warrior]
keywords: [canal, bench, maps, heron]
conversation_style: Unhurried and observant, with gentle irony. Often chooses to sit and look.
clarifying_question_style: Precise about limits, vague about hopes.
goals:
  - Get to know one small place very well.
  - Be useful to someone without overcoming anything.
resistance_patterns:
  - Sits down when the plot speeds up, and says so.
  - Declines quests, deadlines and anything that rewards pushing through.
end_condition:
  satisfaction_signal: Describes something small, at length, for the pleasure of it.
