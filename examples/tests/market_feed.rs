//! The program behind `scripts/demo`.

mod programs;

use programs::{Host, addresses};

#[test]
fn each_subscriber_gets_all_the_quotes_that_fit_its_pattern() {
    for address in addresses() {
        let host = Host::new();
        let mut command = host.command(env!("CARGO_BIN_EXE_market_feed"));
        let output = command.args([&address, "--millis", "50"]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let report = String::from_utf8(output.stdout).unwrap();
        let quotes = |who: &str| -> f64 {
            let line = report.lines().find_map(|line| line.strip_prefix(who));
            let number = line.and_then(|line| line.split_whitespace().next()?.parse().ok());
            number.unwrap_or_else(|| panic!("no {who} in:\n{report}"))
        };
        assert_eq!(quotes("subscriber md.>"), quotes("publisher"));
        // Three of the four instruments are equities.
        let share = quotes("subscriber md.eq.*") / quotes("publisher");
        assert!((0.7..0.8).contains(&share), "{report}");
    }
}
