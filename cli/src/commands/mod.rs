//! The commands. Each has an `Args`, whose comment is its help, and a `run`.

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
}

impl Command {
    pub fn run(self) -> Outcome {
        match self {
            Self::Pub(args) => publish::run(args),
            Self::Sub(args) => subscribe::run(args),
            Self::Serve(args) => serve::run(args),
            Self::Request(args) => request::run(args),
        }
    }
}
