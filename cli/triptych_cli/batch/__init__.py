"""`triptych batch`: sends a file of requests to a server. Its libraries load only when it runs."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--input-file", required=True, metavar="IN")
    parser.add_argument("-o", "--output-file", required=True, metavar="OUT")


def run(arguments: argparse.Namespace) -> None:
    raise NotImplementedError
