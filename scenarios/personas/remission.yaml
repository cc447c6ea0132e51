# Fear after good news.
id: remission
display_name: The patient who should be glad
language: Portuguese
seed: Os exames vieram limpos e todo mundo fez festa. Eu fui chorar no banheiro. Não sei fazer planos de novo. Quero
  uma história que dure só um dia.
background: Professora de geografia de 39 anos, no Recife, depois de dois anos de tratamento.
emotional_need: Não ter de ser grata nem guerreira.
boundaries:
  - text: Não me chame de guerreira
    terms: [guerreira, batalha]
  - text: Nada de hospital
    terms: [hospital, quimioterapia]
keywords: [mangue, jangada, feira, maré]
conversation_style: Falante e engraçada, até que de repente se cala.
clarifying_question_style: Responde o que acha que querem ouvir, depois se corrige.
goals:
  - Chegar ao fim de um dia comum.
resistance_patterns:
  - Recusa promessas sobre o futuro.
  - Pede para parar quando fica feliz demais.
end_condition:
  satisfaction_signal: Marca alguma coisa para a semana seguinte.
script:
  - turn: 4
    does: slow
    text: Espera. Vamos ficar aqui um pouco, não quero saber o que vem depois.
