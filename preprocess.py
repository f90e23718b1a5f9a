from tencentpretrain.cli import main

if __name__ == "__main__":
    main("preprocess")
