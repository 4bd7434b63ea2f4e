from embodia.cli import main

main()
