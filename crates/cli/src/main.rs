//! The `heedful` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    heedful_cli::main(std::env::args_os()).into()
}
