from quantledger.cli.main import main

main()
