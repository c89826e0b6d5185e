from ovdu.cli.app import main

main()
