//! An order gateway on several cores, and a trader that never places an order twice.
//!
//! ```sh
//! gateway serve rdma://10.0.0.1:7000 --lanes 4 --desk equities
//! gateway trade rdma://10.0.0.1:7000 --desk equities
//! ```

mod messages;
mod serve;
mod trade;

use std::process::ExitCode;

use clap::Parser;

/// An order gateway and its client, on any unicast fabric.
#[derive(Parser)]
enum Command {
    /// Takes orders until it is stopped
    Serve(serve::Options),
    /// Places orders, and prints what became of each
    Trade(trade::Options),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Serve(options) => serve::run(&options),
        Command::Trade(options) => trade::run(&options),
    };
    outcome.unwrap_or_else(|cause| {
        eprintln!("gateway: {cause}");
        ExitCode::FAILURE
    })
}
