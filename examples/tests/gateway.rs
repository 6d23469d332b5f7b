//! The order gateway: whatever goes wrong, no order is placed twice.

mod programs;

use std::io::{BufRead, BufReader, Lines, Read};
use std::process::{Child, ChildStderr, Stdio};

use programs::{Host, addresses};

/// A gateway or a trader, killed when dropped.
struct Running {
    child: Child,
    notices: Lines<BufReader<ChildStderr>>,
}

impl Running {
    fn start(host: &Host, arguments: &str) -> Self {
        let mut command = host.command(env!("CARGO_BIN_EXE_gateway"));
        command
            .args(arguments.split(' '))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let notices = BufReader::new(child.stderr.take().unwrap()).lines();
        Self { child, notices }
    }

    /// A gateway that listens, and its address.
    fn gateway(host: &Host, address: &str, exchange_ms: u32) -> (Self, String) {
        let arguments =
            format!("serve {address} --lanes 4 --desk equities --exchange-ms {exchange_ms}");
        let mut gateway = Self::start(host, &arguments);
        let address = gateway
            .await_notice("listening on ")
            .replace("listening on ", "");
        (gateway, address)
    }

    fn await_notice(&mut self, text: &str) -> String {
        let found = self
            .notices
            .by_ref()
            .map(Result::unwrap)
            .find(|line| line.contains(text));
        found.unwrap_or_else(|| panic!("it ended without saying `{text}`"))
    }

    /// Its exit status and its lines, sorted.
    fn finish(mut self) -> (Option<i32>, Vec<String>) {
        self.notices.by_ref().for_each(|line| eprintln!("{line:?}"));
        let mut text = String::new();
        self.child
            .stdout
            .take()
            .unwrap()
            .read_to_string(&mut text)
            .unwrap();
        let mut lines: Vec<_> = text.lines().map(String::from).collect();
        lines.sort();
        (self.child.wait().unwrap().code(), lines)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn trader(host: &Host, address: &str, accounts: u32, orders: u32) -> Running {
    let load = format!("--accounts {accounts} --orders {orders} --deadline-ms 200 --attempts 300");
    Running::start(host, &format!("trade {address} --desk equities {load}"))
}

/// Success, with each order filled once, in order, on its account's lane.
fn all_filled(accounts: u32, orders: u32) -> (Option<i32>, Vec<String>) {
    let fill = |account, order| {
        let (lane, position) = (account % 4, order * 100);
        format!("account {account} order {order}: filled on lane {lane}, position {position}")
    };
    let fills =
        (0..accounts).flat_map(|account| (1..=orders).map(move |order| fill(account, order)));
    (Some(0), fills.collect())
}

fn assert_gave_up(trader: Running, verdict: &str, cause: &str) {
    let (status, lines) = trader.finish();
    assert_eq!((status, lines.len()), (Some(1), 1), "{lines:?}");
    assert!(
        lines[0].contains(verdict) && lines[0].contains(cause),
        "{lines:?}"
    );
}

#[test]
fn orders_are_filled_in_order_on_their_accounts_lanes() {
    for address in ["shm://gateway", "tcp://127.0.0.1:0"] {
        let host = Host::new();
        let (_gateway, address) = Running::gateway(&host, address, 1);
        assert_eq!(trader(&host, &address, 8, 9).finish(), all_filled(8, 9));
    }
}

#[test]
fn an_unknown_desk_and_a_bad_order_are_told_why() {
    for address in addresses() {
        let host = Host::new();
        let _gateway = Running::gateway(&host, &address, 1);
        let trade = |how| {
            Running::start(
                &host,
                &format!("trade {address} --accounts 1 --deadline-ms 30000 {how}"),
            )
        };
        assert_gave_up(trade("--desk rates"), "not placed", "unknown desk `rates`");
        assert_gave_up(
            trade("--desk equities --quantity 0"),
            "not placed",
            "the quantity",
        );
    }
}

#[test]
fn an_order_that_was_never_sent_is_placed_again() {
    for address in addresses() {
        let host = Host::new();
        let mut early = trader(&host, &address, 2, 2);
        assert!(
            early
                .await_notice("never sent")
                .ends_with("placing it again")
        );
        let _gateway = Running::gateway(&host, &address, 1);
        assert_eq!(early.finish(), all_filled(2, 2));
    }
}

#[test]
fn an_order_that_outlasts_its_deadline_is_asked_about_and_filled_once() {
    for address in addresses() {
        let host = Host::new();
        let _gateway = Running::gateway(&host, &address, 700);
        let mut hasty = trader(&host, &address, 2, 2);
        assert!(hasty.await_notice("outcome unknown").ends_with("asking"));
        assert_eq!(hasty.finish(), all_filled(2, 2));
    }
}

#[test]
fn an_order_that_died_with_its_gateway_is_reported_and_not_placed_again() {
    for address in addresses() {
        let host = Host::new();
        let doomed = Running::gateway(&host, &address, 3_600_000);
        let mut bereft = trader(&host, &address, 1, 2);
        bereft.await_notice("outcome unknown");
        drop(doomed);
        let _successor = Running::gateway(&host, &address, 1);
        assert_gave_up(bereft, "order 1: UNKNOWN", "no record");
    }
}
