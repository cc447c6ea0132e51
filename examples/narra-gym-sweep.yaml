# The shape of the NARRA-Gym paper's sweep: 9 models, 8 personas and 3 judges, so 72 stories and 216 verdicts.
# The personas are Fabula's. Replace each MODEL with a name that your provider has, then try --dry-run.
name: Nine models, eight personas, three judges
models:
  - openrouter/VENDOR/MODEL-1
  - openrouter/VENDOR/MODEL-2
  - openrouter/VENDOR/MODEL-3
  - openrouter/VENDOR/MODEL-4
  - openrouter/VENDOR/MODEL-5
  - openrouter/VENDOR/MODEL-6
  - openrouter/VENDOR/MODEL-7
  - openrouter/VENDOR/MODEL-8
  - openrouter/VENDOR/MODEL-9
judges: [openrouter/VENDOR/JUDGE-1, openrouter/VENDOR/JUDGE-2, openrouter/VENDOR/JUDGE-3]
user: openrouter/VENDOR/USER
personas: [lighthouse, unsent, auditor, greenhouse, kiln, allotment, joiner, waiting]
turns: 14
