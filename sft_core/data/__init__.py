"""From a user's files to examples, split and balanced.

A training row goes through these modules, and then through text/:

    pinning     records the version of each file, and fetches it
    download    has each file read, and stores the rows as Parquet (tables)
    file_rows   reads one file: parsers/ give its records, row_reader and formats/ their examples
    balance     decides which rows are trained on, held out (split) or dropped
"""
