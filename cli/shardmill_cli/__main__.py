from shardmill_cli.main import main

main()
