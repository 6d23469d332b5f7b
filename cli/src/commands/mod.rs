//! The commands. Each has an `Args`, whose comment is its help, and a `run`.

mod bench;
mod publish;
mod request;
mod serve;
mod subscribe;

use crate::status::Outcome;

#[derive(clap::Subcommand)]
pub enum Command {
    Pub(publish::Args),
    Sub(subscribe::Args),
    Serve(serve::Args),
    Request(request::Args),
    Bench(bench::Args),
    Doctor(crate::doctor::Args),
}

impl Command {
    pub fn run(self) -> Outcome {
        match self {
            Self::Pub(args) => publish::run(args),
            Self::Sub(args) => subscribe::run(args),
            Self::Serve(args) => serve::run(args),
            Self::Request(args) => request::run(args),
            Self::Bench(args) => bench::run(args),
            Self::Doctor(args) => crate::doctor::run(args),
        }
    }
}
