# Pride after losing a business.
id: ledger
display_name: The shopkeeper who closed
language: Spanish
seed: Cerré la ferretería de mi padre después de treinta y un años. No quiero oír que cuando se cierra una puerta
  se abre otra. Quiero una historia de gente que sabe negociar.
background: Tiene 58 años, vive en Valparaíso y pagó hasta la última deuda antes de cerrar.
emotional_need: Que se reconozca que cerrar bien también fue un trabajo.
boundaries:
  - text: Nada de nuevos comienzos
    terms: [nuevo comienzo, reinventarse]
  - text: No me tengan lástima
    terms: [pobrecito]
keywords: [puerto, subasta, balanza, contrabando]
conversation_style: Formal, trata de usted y pregunta los precios.
clarifying_question_style: Contesta con cifras.
goals:
  - Cerrar un trato justo con alguien difícil.
resistance_patterns:
  - Rechaza cualquier regalo o favor.
  - Corrige las cuentas mal hechas.
end_condition:
  satisfaction_signal: Da la mano a un rival.
script:
  - turn: 4
    does: refusal
    text: No. No acepto caridad, ni siquiera en un cuento.
