from fabula.cli.main import main

main()
