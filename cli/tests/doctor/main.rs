//! `verbus doctor` on healthy and on broken hosts.

mod self_test;

use std::net::UdpSocket;
use std::process::Command;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde_json::Value;
use verbus::{Context, Node, Publisher};
use verbus_lab::namespaces::{self, host, in_private_network};
use verbus_lab::{Change, FAR, IP, NOBODY};

const VERBUS: &str = env!("CARGO_BIN_EXE_verbus");
/// For a stage that is to succeed. It ends as soon as it has.
const LONG: &str = "60";
/// For a stage that is to fail, which takes all of it.
const BRIEF: &str = "3";

struct Diagnosis(Value);

impl Diagnosis {
    /// Runs the command, and checks that its exit status and its fixes agree with its findings.
    fn by(command: &mut Command) -> Self {
        let output = command.arg("--json").output().unwrap();
        let report =
            Self(serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}")));
        let faults = |status| report.findings().filter(move |it| it["status"] == status);
        assert!(
            faults("problem")
                .chain(faults("warning"))
                .all(|it| it["fix"].is_string())
        );
        let expected = i32::from(faults("problem").next().is_some());
        assert_eq!(output.status.code(), Some(expected), "{}", report.0);
        report
    }

    fn of_host() -> Self {
        Self::by(Command::new(VERBUS).arg("doctor"))
    }

    fn of(address: &str, timeout: &str) -> Self {
        Self::by(Command::new(VERBUS).args(["doctor", address, "--timeout", timeout]))
    }

    fn findings(&self) -> impl Iterator<Item = &Value> {
        self.0["findings"].as_array().unwrap().iter()
    }

    #[track_caller]
    fn has(&self, status: &str, check: &str, words: &str) -> &Self {
        let mut matching = self
            .findings()
            .filter(|it| it["status"] == status && it["check"] == check);
        assert!(
            matching.any(|it| it.to_string().contains(words)),
            "{}",
            self.0["findings"]
        );
        self
    }

    #[track_caller]
    fn fails_at(&self, stage: &str, words: &str) -> &Self {
        assert_eq!(self.0["failed_stage"], stage, "{}", self.0["findings"]);
        self.has("problem", stage, words)
    }

    #[track_caller]
    fn passes(&self) -> &Self {
        assert!(self.0["failed_stage"].is_null(), "{}", self.0["findings"]);
        self
    }
}

fn publish(address: &str) -> (Node, Publisher) {
    let node = Context::new().unwrap().node(address).unwrap();
    let publisher = node.publisher("feed").unwrap();
    (node, publisher)
}

/// Runs `verbus pub` on a namespace host, with nothing to send, until it is dropped.
struct QuietPublisher(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl QuietPublisher {
    fn on(number: u8, address: &'static str) -> Self {
        let (stop, stopped) = mpsc::channel();
        let thread = host(number, move || {
            let mut command = Command::new(VERBUS);
            let mut child = command
                .args(["pub", address, "feed", "--wait-for", "1"])
                .spawn()
                .unwrap();
            let _ = stopped.recv();
            let is_waiting = child.try_wait().unwrap().is_none();
            let _ = (child.kill(), child.wait());
            assert!(is_waiting, "the doctor was taken for a subscriber");
        });
        Self(Some((stop, thread)))
    }
}

impl Drop for QuietPublisher {
    fn drop(&mut self) {
        let (stop, thread) = self.0.take().unwrap();
        drop(stop);
        assert!(thread.join().is_ok() || thread::panicking());
    }
}

#[test]
fn a_host_is_told_what_works() {
    let report = Diagnosis::of_host();
    assert_eq!(
        report.0["fabrics"].as_array().unwrap()[..3],
        ["shm", "tcp", "udp"]
    );
    report.has("ok", "locked memory", "");
    if verbus::devices::list().unwrap().is_empty() {
        report.has("note", "device", "no RDMA");
        Diagnosis::of("rdma://127.0.0.1:1", BRIEF).fails_at("route", "use tcp://");
    }
    let text = Command::new(VERBUS).arg("doctor").output().unwrap().stdout;
    assert!(
        String::from_utf8(text)
            .unwrap()
            .contains("works on this host: shm:// tcp:// udp://")
    );
}

#[test]
fn an_unusable_rendezvous_directory_is_a_problem() {
    let report = Diagnosis::by(
        Command::new(VERBUS)
            .arg("doctor")
            .env("VERBUS_DIR", "/proc/nowhere"),
    );
    report.has("problem", "shm", "set VERBUS_DIR");
    assert_eq!(report.0["fabrics"][0], "tcp");
}

#[test]
fn a_wrong_address_is_wrong_usage() {
    let output = Command::new(VERBUS)
        .args(["doctor", "rmda://host:1"])
        .output()
        .unwrap();
    assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0));
}

#[test]
fn a_listener_is_found_without_subscribing_to_it() {
    let (node, publisher) = publish("tcp://127.0.0.1:0");
    let address = node.address();
    Diagnosis::of(&address, LONG)
        .passes()
        .has("ok", "listener", "a publisher answers");
    assert!(publisher.wait_for_subscribers(1, Duration::ZERO).is_err());
    let _server = node.server("orders").unwrap();
    Diagnosis::of(&address, LONG)
        .passes()
        .has("ok", "listener", "a server answers");
}

#[test]
fn a_closed_port_fails_at_the_listener() {
    in_private_network(|| {
        Diagnosis::of("tcp://127.0.0.1:7000", "1").fails_at("listener", "");
        let fan_in = "tcp://127.0.0.1:7000?listen=subscriber";
        Diagnosis::of(fan_in, "0.2").fails_at("listener", "start the subscriber");
        let node = Context::new().unwrap().node(fan_in).unwrap();
        let _subscriber = node.subscriber(">").unwrap();
        (Diagnosis::of(fan_in, LONG).passes()).has("ok", "listener", "a subscriber");
    });
}

#[test]
fn a_group_with_a_publisher_passes_and_shows_the_chosen_interface() {
    in_private_network(|| {
        let _publisher = QuietPublisher::on(1, "udp://239.1.1.1:7000");
        let report = host(2, || Diagnosis::of("udp://239.1.1.1:7000", LONG))
            .join()
            .unwrap();
        report.passes().has("ok", "traffic", "192.0.2.1");
        report.has(
            "ok",
            "route",
            "eth0 (192.0.2.2), chosen by the routing table",
        );
    });
}

#[test]
fn a_publisher_on_another_interface_is_found_there() {
    in_private_network(|| {
        let _publisher = QuietPublisher::on(1, "udp://239.1.1.1:7000?iface=eth1");
        let examine = || {
            Diagnosis::of("udp://239.1.1.1:7000?iface=eth1", LONG).passes();
            Diagnosis::of("udp://239.1.1.1:7000", BRIEF).fails_at("interface", "add `?iface=eth1`");
            let both = Diagnosis::of("udp://239.1.1.1:7000?iface=eth1&b_iface=eth0", BRIEF);
            both.has("ok", "traffic", "198.51.100.1")
                .fails_at("interface", "not on eth0");
        };
        host(2, examine).join().unwrap();
    });
}

#[test]
fn a_group_fails_at_the_route_at_the_join_or_in_silence() {
    in_private_network(|| {
        let examine = || {
            let group = "udp://239.1.1.1:7000";
            Diagnosis::of(group, "0.5").fails_at("silent", "querier");
            Diagnosis::of(&format!("{group}?iface=eth9"), BRIEF)
                .fails_at("route", "eth1 (198.51.100.1)");
            namespaces::sh("echo 0 >/proc/sys/net/ipv4/igmp_max_memberships");
            Diagnosis::of(group, BRIEF).fails_at("join", "igmp_max_memberships");
            namespaces::sh("ip route flush 224.0.0.0/4");
            Diagnosis::of(group, BRIEF).fails_at("route", "no route to group");
        };
        host(1, examine).join().unwrap();
    });
}

#[test]
fn a_group_that_carries_only_foreign_traffic_says_so() {
    in_private_network(|| {
        let doctor = host(2, || Diagnosis::of("udp://239.1.1.1:7000", BRIEF));
        let sender = host(1, move || {
            let socket = UdpSocket::bind("192.0.2.1:0").unwrap();
            verbus_lab::wait_for("the doctor", || {
                socket
                    .send_to(b"someone else's feed", "239.1.1.1:7000")
                    .unwrap();
                doctor.is_finished().then_some(())
            });
            doctor.join().unwrap()
        });
        sender
            .join()
            .unwrap()
            .fails_at("foreign", "none from a verbus publisher");
    });
}

#[test]
fn a_smaller_mtu_than_the_publishers_is_named() {
    in_private_network(|| {
        let _publisher = QuietPublisher::on(1, "udp://239.1.1.1:7000");
        let examine = || {
            namespaces::sh("ip link set eth0 mtu 1300");
            Diagnosis::of("udp://239.1.1.1:7000", LONG).fails_at("mtu", "?mtu=1272");
        };
        host(2, examine).join().unwrap();
    });
}

#[test]
#[ignore = "needs the lab"]
fn lab_devices_ports_and_gids_are_shown() {
    let _changes = (Change::link_down("far0"), Change::mtu("eth1", 1500));
    let report = Diagnosis::of_host();
    report
        .has(
            "ok",
            "device",
            "inline up to 512 bytes; XRC: no; UD: yes; multicast: 8192 groups",
        )
        .has(
            "ok",
            "port",
            "rxe0 port 1: RoCE, active, 2.5 Gb/s (1X SDR), MTU 4096",
        )
        .has("ok", "gid", "(192.0.2.1, RoCE v2, eth0)")
        .has("warning", "port", "rxe_far port 1: RoCE, down")
        .has("note", "mtu", "ip link set eth1 mtu");
    assert_eq!(
        report.0["fabrics"].as_array().unwrap()[3..],
        ["rdma", "rdma+ud", "rdma+mc"]
    );
    assert_eq!(report.0["devices"][1]["ports"][0]["mtu"], 1024);
}

#[test]
#[ignore = "needs the lab"]
fn lab_xrc_is_listed_where_the_device_has_it() {
    assert_eq!(
        Diagnosis::of_host().has("ok", "device", "XRC: yes").0["fabrics"][4],
        "rdma+xrc"
    );
}

#[test]
#[ignore = "needs the lab"]
fn lab_each_device_is_told_what_it_lacks_with_xrc_on_the_others() {
    verbus_lab::mock("no-srq@rxe1,no-windows@rxe_near");
    let report = Diagnosis::of_host();
    let all = "rdma:// rdma+xrc:// rdma+ud:// rdma+mc://";
    let lines = |status| {
        let lines = report.findings().filter(|it| it["check"] == "fabrics");
        let lines = lines.filter(|it| it["status"] == status);
        lines
            .map(|it| it["summary"].as_str().unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        lines("ok"),
        [
            &format!("rxe0: {all}"),
            "rxe1: rdma:// rdma+ud:// rdma+mc://",
            &format!("rxe_far: {all}"),
            &format!("rxe_near: {all}"),
        ]
    );
    assert_eq!(lines("note").len(), 3, "{}", report.0["findings"]);
    report
        .has("note", "fabrics", "rxe1 has no shared receive queue")
        .has("note", "fabrics", "rxe1 has no XRC")
        .has("note", "fabrics", "rxe_near has no type 2 memory windows");
}

#[test]
#[ignore = "needs the lab"]
fn lab_siw_beside_soft_roce_gets_its_own_list() {
    let _mixed = Change::new(
        "rdma link delete siw1; rdma link add rxe1 type rxe netdev eth1",
        "rdma link delete rxe1; rdma link add siw1 type siw netdev eth1",
    );
    // The mock provider wraps one driver at a time.
    let report = Diagnosis::by(Command::new(VERBUS).arg("doctor").env_remove("LD_PRELOAD"));
    report
        .has("ok", "fabrics", "rxe1: rdma:// rdma+ud:// rdma+mc://")
        .has("ok", "fabrics", "\"siw0: rdma://\"")
        .has("note", "fabrics", "siw0 has no type 2 memory windows")
        .has(
            "note",
            "fabrics",
            "siw0 is iWARP, which has only reliable connections, so rdma+mc://",
        );
}

#[test]
#[ignore = "needs the lab"]
fn lab_64_kib_of_locked_memory_gets_the_error_that_start_up_gives() {
    // Only the capability exempts root from the limit.
    let limited = || {
        let mut command = Command::new("prlimit");
        command.args([
            "--memlock=65536",
            "setpriv",
            "--bounding-set=-ipc_lock",
            VERBUS,
        ]);
        command
    };
    let start_up = limited()
        .args(["pub", "rdma://0.0.0.0:0", "feed"])
        .output()
        .unwrap();
    let start_up = String::from_utf8(start_up.stderr).unwrap();
    let cause = &start_up[start_up.find("the locked-memory").unwrap()..start_up.find(';').unwrap()];
    assert!(cause.contains("limit is 64 KiB and RDMA needs"));
    let report = Diagnosis::by(limited().arg("doctor"));
    report
        .has("problem", "locked memory", cause)
        .has("problem", "locked memory", "ulimit -l");
    assert_eq!(report.0["fabrics"].as_array().unwrap().len(), 3);
}

#[test]
#[ignore = "needs the lab"]
fn lab_an_address_gets_its_gid_its_listener_or_its_failure() {
    let _small = Change::mtu("far0", 1500);
    let (node, _publisher) = publish(&format!("rdma+ud://{FAR}:0"));
    let _server = node.server("orders").unwrap();
    let report = Diagnosis::of(&node.address(), "5");
    report
        .passes()
        .has("ok", "route", "through rxe_near port 1, GID")
        .has("warning", "mtu", "1024");
    let gid = &report.0["paths"][0]["gid"];
    assert!(gid["address"] == "203.0.113.1" && gid["roce_version"] == 2 && gid["index"].is_u64());

    let (node, _publisher) = publish(&format!("rdma://{IP}:0"));
    Diagnosis::of(&node.address(), "5")
        .passes()
        .has("ok", "listener", "a publisher answers");
    Diagnosis::of(&format!("rdma://{IP}:1"), BRIEF).fails_at("listener", "nothing listens");
    Diagnosis::of(&format!("rdma://{NOBODY}:1"), "1").fails_at("route", "no RDMA device reaches");
    Diagnosis::of("rdma://127.0.0.1:1", BRIEF).fails_at("route", "loopback");
}

#[test]
#[ignore = "needs the lab"]
fn lab_a_group_passes_or_names_its_stage() {
    let _publisher = publish("rdma+mc://239.1.1.1:7000?iface=near0");
    let examine = |rest, timeout| Diagnosis::of(&format!("rdma+mc://239.1.1.1:{rest}"), timeout);
    examine("7000?iface=far0", LONG)
        .passes()
        .has("ok", "traffic", "203.0.113.1");
    examine("7001?iface=far0", BRIEF).fails_at("foreign", "check the port number");
    examine("7000?iface=lo", BRIEF).fails_at("route", "has no RDMA device");
    examine("7000?iface=far0&ipoib=on", BRIEF).fails_at("join", "no IPoIB groups");
    let _small = Change::mtu("far0", 1500);
    examine("7000?iface=far0", LONG).fails_at("mtu", "?mtu=1024");
    let _pulled = Change::link_down("far0");
    examine("7000?iface=far0", BRIEF).fails_at("route", "is down");
}
