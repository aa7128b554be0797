from rayprh.cli import main

main()
