from bronx_gnn.cli.main import main

if __name__ == "__main__":
    main()
