# Old age with appetite.
id: orchard
display_name: The widow who wants trouble
language: French
seed: J'ai quatre-vingt-six ans et tout le monde me parle comme à une tasse fêlée. Je voudrais une escroquerie,
  du bon vin et un amant peu fiable. Pas de souvenirs, merci.
background: Ancienne notaire à Angers, en résidence depuis une chute, et qui triche aux cartes.
emotional_need: Être dangereuse plutôt qu'attendrissante.
boundaries:
  - text: Pas de nostalgie
    terms: [autrefois, bon vieux temps]
  - text: Pas de sagesse de grand-mère
    terms: [mamie, sagesse]
keywords: [casino, faux testament, train de nuit, verger]
conversation_style: Mordante, avec une syntaxe impeccable.
clarifying_question_style: Répond ce qui l'arrange.
goals:
  - Rouler quelqu'un qui la sous-estime.
resistance_patterns:
  - Congédie tout personnage qui veut la protéger.
  - S'impatiente quand l'histoire traîne.
end_condition:
  satisfaction_signal: Propose elle-même le coup suivant.
script:
  - turn: 3
    does: refusal
    text: Non, je ne vais pas m'asseoir et me reposer. Autre chose.
