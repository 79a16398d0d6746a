from stegacli.cli.app import main

main()
