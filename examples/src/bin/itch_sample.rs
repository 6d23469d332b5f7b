//! Writes a made-up trading day as an ITCH 5.0 file, for when no real one is at hand.
//!
//! ```sh
//! itch_sample --symbols 100 --messages 100000 > day.itch
//! ```

use std::io::{self, BufWriter, Write};

use clap::Parser;
use verbus_feeds::synthetic::Day;

/// Writes a made-up ITCH 5.0 file to stdout. Its symbols are A, B, ... Z, AA and so on.
#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..))]
    symbols: u16,
    #[arg(long, default_value_t = 100_000)]
    messages: usize,
    /// Nanoseconds between messages
    #[arg(long, default_value_t = 100_000)]
    spacing: u32,
}

fn main() -> io::Result<()> {
    let (options, mut output) = (Options::parse(), BufWriter::new(io::stdout().lock()));
    for message in Day::new(options.symbols)
        .spaced(options.spacing.into())
        .take(options.messages)
    {
        output.write_all(&(message.len() as u16).to_be_bytes())?;
        output.write_all(&message)?;
    }
    output.flush()
}
