//! The `heedful` command, as a library so that the Python wheel can call it too.

use std::ffi::OsString;

use clap::Parser;

/// Exact attention, as fast as the hardware allows.
#[derive(Parser)]
#[command(name = "heedful", bin_name = "heedful", version, arg_required_else_help = true)]
struct Command {}

/// Runs the command and returns its exit status. `args` starts with the program's name.
pub fn main(args: impl IntoIterator<Item = OsString>) -> u8 {
    match Command::try_parse_from(args) {
        Ok(Command {}) => 0,
        Err(error) => {
            let _ = error.print();
            if error.use_stderr() { 2 } else { 0 }
        }
    }
}
