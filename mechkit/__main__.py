from mechkit.cli import main

main()
