//! What a source met besides ordinary messages.

use std::fmt;

macro_rules! counts {
    ($($name:ident: $meaning:literal,)+) => {
        /// What a source skipped, repaired or did not know. It displays those that are not zero.
        #[derive(Debug, Clone, Default, PartialEq, Eq)]
        pub struct Counts {
            $(#[doc = $meaning] pub $name: u64,)+
        }

        impl Counts {
            fn each(&self) -> impl Iterator<Item = (&'static str, u64)> {
                [$(($meaning, self.$name),)+].into_iter()
            }
        }
    };
}

counts! {
    unknown: "messages of unknown type or size passed on",
    duplicates: "duplicate messages dropped",
    late: "messages dropped as too late",
    restarts: "sequence restarts",
    heartbeats: "heartbeats",
    requests: "re-requests sent",
    recovered: "messages recovered by re-request",
    not_udp: "packets skipped as not UDP",
    fragments: "IP fragments skipped",
    snapped: "packets skipped as cut short by the capture",
    damaged: "packets skipped as malformed",
    foreign: "packets skipped as of another session",
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        for (meaning, count) in self.each().filter(|(_, count)| *count > 0) {
            write!(f, "{separator}{meaning}: {count}")?;
            separator = ", ";
        }
        Ok(())
    }
}
