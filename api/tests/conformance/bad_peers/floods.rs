//! Peers that take all that they can get, and the others, who must still be served.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use verbus::{ErrorKind, Event};
use verbus_lab::namespaces;
use verbus_proto::wire::record::Kind;

use super::{LANE_0, STREAM, VERSION, preamble, record_of};
use crate::harness::*;

conformance! {
    host:
        connections_that_say_nothing_get_a_share_of_the_descriptors,
        a_listener_out_of_descriptors_says_so_and_recovers;
    [Tcp UdpHost]: a_call_beyond_the_descriptors_or_ports_fails_at_once_and_says_which;
    [Tcp]: only_a_few_long_handshakes_are_held_at_once;
    unicast: a_client_that_never_lets_up_starves_nobody;
}

/// So that no time-out does the work.
fn endless_timeout(fixture: &Fixture) -> &'static str {
    match fixture.fabric {
        Fabric::Shm => "",
        _ => "liveness=600s",
    }
}

/// Other tests' children must not inherit it: some have few descriptors to spare.
fn new_socket(family: AddressFamily, kind: SocketType) -> OwnedFd {
    net::socket_with(family, kind, SocketFlags::CLOEXEC, None).unwrap()
}

/// Connects to the one listener at `fixture`. Over TCP it comes from another host than clients do.
fn intrude(fixture: &Fixture) -> OwnedFd {
    if fixture.fabric == Fabric::Tcp {
        let socket = new_socket(AddressFamily::INET, SocketType::STREAM);
        net::bind(&socket, &SocketAddr::new(fixture.socket.ip(), 0)).unwrap();
        net::connect(&socket, &fixture.socket).unwrap();
        return socket;
    }
    let directory = verbus_transport::runtime::discovery::DiscoveryDir::open().unwrap();
    let names = directory.list(&format!("{}@", &fixture.address["shm://".len()..]));
    let socket = new_socket(AddressFamily::UNIX, SocketType::SEQPACKET);
    let address = SocketAddrUnix::new(directory.entry(&names[0])).unwrap();
    net::connect(&socket, &address).unwrap();
    socket
}

/// Waits until the listener has hung up on all of `sockets` but `kept` at most.
#[track_caller]
fn await_hang_ups(sockets: &[impl AsFd], kept: usize) {
    repeat_until("the listener to hang up", || {
        std::thread::sleep(MOMENT);
        let mut polled = Vec::from_iter(sockets.iter().map(|s| PollFd::new(s, PollFlags::RDHUP)));
        let hung_up = poll(&mut polled, Some(&Timespec::default())).unwrap_or(0);
        sockets.len() - hung_up <= kept
    });
}

fn limit_descriptors(count: u64) {
    let (current, maximum) = (Some(count), getrlimit(Resource::Nofile).maximum);
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap();
}

fn connections_that_say_nothing_get_a_share_of_the_descriptors(fixture: &Fixture) {
    const DESCRIPTORS: usize = 96;
    let serve: ChildMain = |fixture, options| {
        limit_descriptors(DESCRIPTORS as u64);
        serve_echo(fixture, options);
    };
    let _server = fixture
        .spawn(serve, endless_timeout(fixture))
        .expect("serving");
    // Over TCP a connection can stall before its preamble, or after it.
    let mut stalled = Vec::new();
    if fixture.fabric == Fabric::Tcp {
        stalled.extend((0..DESCRIPTORS).map(|_| {
            let socket = intrude(fixture);
            // It may have been turned away already.
            let _ = net::send(&socket, &preamble(VERSION, LANE_0), SendFlags::NOSIGNAL);
            socket
        }));
    }
    let silent = Vec::from_iter((0..DESCRIPTORS).map(|_| intrude(fixture)));
    await_hang_ups(&stalled, DESCRIPTORS / 4);
    await_hang_ups(&silent, DESCRIPTORS / 4);
    if fixture.fabric == Fabric::Shm {
        // Its time-out is fixed, but hangs up without a word.
        let was_told = |socket: &&OwnedFd| {
            let mut answer = [0; 256];
            let _ = net::recv(socket, &mut answer, RecvFlags::DONTWAIT);
            String::from_utf8_lossy(&answer).contains("too many connections")
        };
        assert!(silent.iter().filter(was_told).count() >= DESCRIPTORS / 4);
    }
    assert_eq!(fixture.caller("").call(b"in").unwrap(), b"in");
}

fn a_listener_out_of_descriptors_says_so_and_recovers(fixture: &Fixture) {
    let serve: ChildMain = |fixture, _| {
        let mut responder = fixture.responder("");
        say("serving");
        let mut answer_one = || responder.take().1.send(b"").unwrap();
        answer_one();
        // Every number below the first half of these is now taken.
        let [first, files @ ..] = [(); 64].map(|()| std::fs::File::open("/dev/null").unwrap());
        if fixture.fabric == Fabric::Shm {
            // Enough to accept a peer, but not to take its files.
            drop(first);
        }
        let usual = getrlimit(Resource::Nofile);
        limit_descriptors(files[32].as_raw_fd() as u64);
        say("full");
        answer_one();
        say(responder.node.take_warning(ErrorKind::Exhausted));
        setrlimit(Resource::Nofile, usual).unwrap();
        responder.take().1.send(b"").unwrap();
        hold();
    };
    // Other processes dial every socket in a shared directory, which takes a descriptor for a moment.
    let directory = tempfile::tempdir().unwrap();
    let variable = format!("VERBUS_DIR={}", directory.path().display());
    let meet: ChildMain = |fixture, _| {
        let mut early = fixture.connected_caller("");
        early.call(b"").unwrap();
        hold();
        let mut late = fixture.caller("");
        let says_why = |event: &Event| event.to_string().contains("`ulimit -n`").then_some(());
        late.node.take_event("the listener's reason", says_why);
        early.call(b"").unwrap();
        repeat_until("the listener to recover", || late.call(b"").is_ok());
    };
    let server = fixture.spawn_under(&["env", &variable], serve, "");
    let server = server.expect("serving");
    let mut clients = fixture.spawn_under(&["env", &variable], meet, "");
    let server = server.expect("full");
    clients.release();
    assert_says(&server.hear(), &[&fixture.address, "cannot", "ulimit -n"]);
    clients.finish();
}

fn a_call_beyond_the_descriptors_or_ports_fails_at_once_and_says_which(fixture: &Fixture) {
    fn call_until_refused(fixture: &Fixture) -> verbus::Error {
        let mut callers = Vec::new();
        let cause = (0..100).find_map(|_| {
            callers.push(fixture.caller(""));
            callers.last_mut()?.call(b"").err()
        });
        never_sent(Err::<(), _>(cause.expect("a limit")))
    }
    let serve: ChildMain = |fixture, _| {
        limit_descriptors(64);
        serve_echo(fixture, "");
    };
    namespaces::in_private_network(|| {
        let _server = fixture.spawn(serve, "").expect("serving");
        fixture.alone(|fixture, _| {
            limit_descriptors(32);
            let cause = call_until_refused(fixture);
            assert_eq!(cause.kind(), ErrorKind::Exhausted);
            assert_says(&cause, &["cannot connect", "ulimit -n"]);
        });
        let cause = call_until_refused(fixture);
        assert_eq!(cause.kind(), ErrorKind::Refused);
        assert_says(&cause, &["the listener cannot", "ulimit -n"]);
        namespaces::sh("echo 50000 50003 > /proc/sys/net/ipv4/ip_local_port_range");
        let other = fixture.another();
        let (_server, cause) = (other.echo(""), call_until_refused(&other));
        assert_eq!(cause.kind(), ErrorKind::Exhausted);
        assert_says(&cause, &["no free port", "ip_local_port_range"]);
    });
}

fn only_a_few_long_handshakes_are_held_at_once(fixture: &Fixture) {
    let source = fixture.source(endless_timeout(fixture));
    let (len, part) = (4_000_000_u64, [0; 40_000]);
    let description = (len | u64::from(Kind::HANDSHAKE.0) << 32).to_le_bytes();
    let start = [
        preamble(VERSION, STREAM),
        record_of(Kind::BEGIN, 0, &description),
        record_of(Kind::PART, 0, &part),
        record_of(Kind::PART, part.len() as u32, &part),
    ];
    let hogs = [(); 20].map(|()| {
        let mut stream = TcpStream::from(intrude(fixture));
        // It may be turned away before it has sent all that.
        let _ = stream.write_all(&start.concat());
        stream
    });
    await_hang_ups(&hogs, 8);
    let patterns = (0..1000).map(|n| format!("{n:0250}"));
    let _wordy = fixture.node("").subscriber_of(patterns).unwrap();
    source.await_subscribers(1);
}

fn a_client_that_never_lets_up_starves_nobody(fixture: &Fixture) {
    let mut responder = fixture.responder("");
    let (mut greedy, mut modest) = (fixture.connected_caller(""), fixture.connected_caller(""));
    for _ in 0..fixture.scale(500, 20) {
        greedy.request(b"more", distant());
    }
    let (deadline, mut asked, mut was_served) = (distant(), None, false);
    repeat_until("the modest client's turn", || {
        responder.server.wait(MOMENT);
        // Each of the flood's requests is replaced as it is answered, and the poll has no limit.
        responder.server.poll(usize::MAX, |request, reply| {
            was_served |= request.bytes() == b"one";
            reply.send(b"").unwrap();
            asked.get_or_insert_with(|| modest.request(b"one", deadline));
            if !was_served {
                assert!(
                    std::time::Instant::now() < deadline,
                    "the flood has the server"
                );
                greedy.client.poll(usize::MAX, |_, _| {});
                while greedy.client.in_flight() < fixture.scale(500, 20)
                    && greedy.client.request(b"more", deadline).is_ok()
                {}
            }
        });
        was_served
    });
}
