//! Flags that several commands have.

use std::path::Path;
use std::time::Duration;

use clap::ValueEnum;
use verbus::Pattern;

use crate::address::with_option;
use crate::status::{Failure, Result};

/// Checks a command's patterns. Several that are all files come of a `*` that was not quoted.
pub fn check_patterns(patterns: &[String]) -> Result<Pattern> {
    if patterns.len() > 1 && patterns.iter().all(|it| Path::new(it).exists()) {
        return Err(Failure::usage(format!(
            "the patterns are the names of files, such as `{}`, so the shell has expanded a *; \
             quote it, or run this in another directory",
            patterns[0]
        )));
    }
    Ok(Pattern::any_of(patterns)?)
}

pub fn size(text: &str) -> Result<usize, &'static str> {
    verbus_proto::units::parse_size(text).ok_or("it takes a size such as 32, 4KiB or 1MiB")
}

pub fn positive_size(text: &str) -> Result<u64, &'static str> {
    let size = size(text).ok().filter(|size| *size > 0);
    (size.map(|size| size as u64)).ok_or("it takes a size above 0, such as 256MiB")
}

#[derive(clap::Args, Debug, Clone, Default)]
pub struct Common {
    /// The longest wait for a peer, a message or a reply [default: for ever; 5 for `request`]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, display_order = 100)]
    pub timeout: Option<Duration>,

    /// How to pass the time until something happens [default: block; spin for `bench`]
    #[arg(long, value_name = "MODE", ignore_case = true, display_order = 101)]
    pub wait: Option<Wait>,

    /// Run on this CPU
    #[arg(long, value_name = "N", display_order = 102)]
    pub cpu: Option<usize>,
}

impl Common {
    /// `address` with the option that `--wait` stands for.
    pub fn apply(&self, address: &str) -> String {
        with_choice(address, "wait", self.wait)
    }
}

#[derive(ValueEnum, Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Spin,
    Yield,
    Block,
}

#[derive(ValueEnum, Debug, Clone, Copy, PartialEq, Eq)]
pub enum Slow {
    Block,
    Drop,
}

/// `address` with an option set to a flag's value, if the flag was given.
pub fn with_choice(address: &str, name: &str, choice: Option<impl ValueEnum>) -> String {
    match choice.and_then(|choice| choice.to_possible_value()) {
        Some(value) => with_option(address, name, value.get_name()),
        None => address.to_owned(),
    }
}

/// Parses a time in seconds, such as `5` or `0.25`.
pub fn seconds(text: &str) -> Result<Duration, String> {
    verbus_proto::units::parse_seconds(text)
        .ok_or_else(|| "it takes a number of seconds, such as 5 or 0.25".into())
}

/// Parses a rate or a speed.
pub fn positive(text: &str) -> Result<f64, String> {
    let number = text.parse().ok();
    number
        .filter(|number: &f64| number.is_finite() && *number > 0.0)
        .ok_or_else(|| "it takes a number above 0, such as 1000, 0.5 or 1e6".into())
}
