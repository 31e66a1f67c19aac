from outlen.cli import main

main()
