//! The user's own memory on `shm://`: overlapping copies, idle pages, and gets and puts with and
//! without `process_vm_readv`.

use verbus::{Access, Context, Exposure, Item, Region, Remote, SendError, Token};

use crate::harness::Seen::{End, Messages};
use crate::harness::*;

conformance! {
    [Shm]:
        a_body_is_whole_for_subscribers_that_copy_it_out_early_and_for_those_that_do_not,
        requests_and_replies_are_copied_out_as_they_are_copied_in,
        loans_are_read_where_they_were_written_and_hold_up_no_other_reply,
        a_publisher_that_dies_in_a_copy_leaves_the_posted_memory_for_the_next,
        idle_peers_keep_no_large_message_but_a_stream_s_last,
        gets_and_puts_need_no_thread_of_the_owner_where_the_kernel_copies,
        gets_and_puts_go_through_a_ring_where_the_kernel_refuses,
        memory_stays_in_use_while_a_frozen_peer_could_still_write_it;
}

const MIB: usize = 1 << 20;
const LENS: [usize; 5] = [3 * MIB + 5, 100, 300_001, MIB, 70_000];
const HEADER_LEN: usize = 13;

fn region(bytes: Vec<u8>) -> Region<Vec<u8>> {
    Context::new().unwrap().register(bytes)
}

/// Sends payload `number` as a header and a span.
fn publish(source: &mut Source, len: usize) {
    let bytes = region(payload(source.next, len));
    let (header, body) = (
        &bytes.get().unwrap()[..HEADER_LEN],
        bytes.span(HEADER_LEN..),
    );
    repeat_until("room", || {
        match source.publisher.send_from(header, body.as_ref().unwrap()) {
            Err(SendError::BackPressured) => {
                verbus::wait_any(&[&source.publisher], MOMENT);
                false
            }
            outcome => outcome.map(|()| true).unwrap(),
        }
    });
    source.next += 1;
    drop(body);
    assert!(bytes.is_free());
}

/// Checks a message that came as `header` and `len` bytes of `memory`.
#[track_caller]
fn check_parts(number: u64, header: &[u8], memory: &Region<Vec<u8>>, len: usize) {
    check_payload(number, &[header, &memory.get().unwrap()[..len]].concat());
}

/// Takes messages into one buffer until a stream stops, and returns how many.
fn receive_all(feed: &mut Feed, memory: &mut Region<Vec<u8>>) -> u64 {
    let (mut count, mut has_stopped) = (0, false);
    repeat_until("the end", || {
        if memory.is_free() {
            let span = memory.span_mut(..).unwrap();
            (feed.subscriber.receive_into(count, HEADER_LEN, span)).unwrap();
        }
        feed.subscriber.wait(MOMENT);
        feed.subscriber.poll(8, |item| match item {
            Item::Message(message) => {
                let placed = message.placed().unwrap();
                assert_eq!(placed.id, count);
                check_parts(message.sequence(), message.bytes(), memory, placed.len);
                count += 1;
            }
            Item::Gap(_) => {}
            _ => has_stopped = true,
        });
        has_stopped
    });
    count
}

fn a_body_is_whole_for_subscribers_that_copy_it_out_early_and_for_those_that_do_not(
    fixture: &Fixture,
) {
    for options in ["", "stamp=on&copy=on", "slow=drop"] {
        let fixture = &fixture.another();
        let mut source = fixture.source(options);
        let plain = fixture.reader(options);
        let count = std::thread::scope(|scope| {
            let placing = scope
                .spawn(|| receive_all(&mut fixture.feed(options), &mut region(vec![0; 4 * MIB])));
            source.await_subscribers(2);
            (LENS.repeat(4).into_iter()).for_each(|len| publish(&mut source, len));
            source.close();
            placing.join().unwrap()
        });
        let heard = plain.join().unwrap();
        heard.assert_accounts_for(0..20);
        assert!(count > 0 && (options == "slow=drop" || count == 20 && heard.lost == 0));
    }
}

fn requests_and_replies_are_copied_out_as_they_are_copied_in(fixture: &Fixture) {
    let mut responder = fixture.responder("");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (mut caller, mut memory) = (fixture.connected_caller(""), region(vec![0; 4 * MIB]));
            for (number, len) in (0..).zip(LENS) {
                let bytes = region(payload(number, len));
                let (header, client) = (&bytes.get().unwrap()[..HEADER_LEN], &mut caller.client);
                (client.receive_into(number, HEADER_LEN, memory.span_mut(..).unwrap())).unwrap();
                (client.request_from(header, &bytes.span(HEADER_LEN..).unwrap(), distant()))
                    .unwrap();
                assert!(bytes.is_free());
                repeat_until("the reply", || {
                    client.wait(MOMENT);
                    1 == client.poll(1, |_, reply| {
                        let reply = reply.unwrap();
                        assert_eq!(reply.placed().unwrap().len, len - HEADER_LEN);
                        check_parts(number, reply.bytes(), &memory, len - HEADER_LEN);
                    })
                });
            }
        });
        let (server, mut memory) = (&mut responder.server, region(vec![0; 4 * MIB]));
        for _ in LENS {
            (server.receive_into(0, HEADER_LEN, memory.span_mut(..).unwrap())).unwrap();
            repeat_until("a request", || {
                server.wait(MOMENT);
                1 == server.poll(1, |request, reply| {
                    let body = memory.span(..request.placed().unwrap().len).unwrap();
                    reply.send_from(request.bytes(), &body).unwrap();
                })
            });
        }
    });
}

fn loans_are_read_where_they_were_written_and_hold_up_no_other_reply(fixture: &Fixture) {
    let (options, len) = ("max_message=2MiB", 2 * MIB);
    let (mut responder, mut caller) = (
        fixture.responder(options),
        fixture.connected_caller(options),
    );
    let mut exchange = |number| {
        let mut loan = caller.client.loan(len, distant()).unwrap();
        fill_payload(number, &mut loan);
        let (id, (request, reply)) = (loan.send(), responder.take());
        check_payload(number, &request);
        let mut loan = reply.loan(len).unwrap();
        loan.copy_from_slice(&request);
        (id, loan)
    };
    // The third finds the room for loans taken, and is copied.
    for (number, (id, loan)) in [0, 1, 2].map(|it| (it, exchange(it))).into_iter().rev() {
        loan.send();
        check_payload(number, &caller.outcome(id).unwrap());
    }
    let copied = [&caller.node, &responder.node].map(|node| node.total(|it| it.bytes_copied));
    assert_eq!(copied, [0, len as u64]);
}

fn a_publisher_that_dies_in_a_copy_leaves_the_posted_memory_for_the_next(fixture: &Fixture) {
    // The file's second half is cut off, so the copy ends the process with SIGBUS.
    let die_in_a_copy: ChildMain = |fixture, _| {
        let (mut source, file) = (fixture.source(""), tempfile::tempfile().unwrap());
        file.set_len(2 * MIB as u64).unwrap();
        // SAFETY: nothing changes the bytes, and reading those that have gone is meant to be fatal.
        let map = unsafe { memmap2::Mmap::map(&file) }.unwrap();
        file.set_len(MIB as u64).unwrap();
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)
            .unwrap();
        let bytes = Context::new().unwrap().register_read_only(map);
        source.await_subscribers(1);
        let _ = source.publisher.send_from(&[], &bytes.span(..).unwrap());
    };
    let (mut feed, mut memory) = (fixture.feed(""), region(vec![0; 4 * MIB]));
    let _child = fixture.spawn(die_in_a_copy, "");
    assert_eq!(receive_all(&mut feed, &mut memory), 0);
    let mut source = fixture.source("grace=0");
    source.await_subscribers(1);
    publish(&mut source, MIB);
    source.close();
    assert_eq!(receive_all(&mut feed, &mut memory), 1);
}

/// The bytes of arenas that are resident, counted once for each mapping.
fn arena_bytes() -> usize {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let kib = |mapping: &str| {
        let field = mapping
            .split_once("\nRss:")
            .unwrap()
            .1
            .split_whitespace()
            .next();
        field.unwrap().parse::<usize>().unwrap()
    };
    maps.split("verbus-arena").skip(1).map(kib).sum::<usize>() << 10
}

fn idle_peers_keep_no_large_message_but_a_stream_s_last(fixture: &Fixture) {
    fixture.alone(|fixture, _| {
        let (_server, mut caller) = (fixture.echo(""), fixture.connected_caller(""));
        let (mut source, mut feed) = fixture.pair("");
        let other = fixture.another();
        let mut unread = other.source("grace=0");
        let request = payload(0, 16 * MIB);
        assert!(caller.call(&request).unwrap() == request);
        source.send_to(&mut feed, 2, 16 * MIB);
        source.send_to(&mut feed, 1, 8);
        feed.read_to(3);
        unread.send(1, 2 * MIB);
        assert!(arena_bytes() > 32 * MIB);
        repeat_until("the pages to go", || {
            std::thread::sleep(10 * MOMENT);
            arena_bytes() < 3 * MIB
        });
        for (fixture, source, kept) in [(fixture, &source, 2..3), (&other, &unread, 0..1)] {
            let mut late = fixture.feed("join=oldest");
            late.read_to(kept.end);
            source.close();
            assert_eq!(late.read_stops(1), [Messages(kept), End]);
        }
        assert!(caller.call(&request).unwrap() == request);
    });
}

/// Answers the next request with a token for all of `memory`.
fn grant(responder: &mut Responder, memory: &mut Region<Vec<u8>>) -> Exposure {
    let (reply, span) = (responder.take().1, memory.span_mut(..).unwrap());
    let exposure = reply.remote().expose_mut(span, Access::ReadWrite).unwrap();
    reply.send(&exposure.token().to_bytes()).unwrap();
    exposure
}

fn ask_for_token(fixture: &Fixture) -> (Caller, Remote, Token) {
    let mut caller = fixture.connected_caller("");
    let token = Token::from_bytes(&caller.call(b"").unwrap()).unwrap();
    let remote = caller.client.remote().unwrap();
    (caller, remote, token)
}

/// Exposes payload 1, and expects to find payload 2 there. With options, it polls meanwhile.
fn own_memory(fixture: &Fixture, options: &str) {
    let (mut responder, mut memory) = (fixture.responder(options), region(payload(1, LENS[0])));
    say("serving");
    let exposure = grant(&mut responder, &mut memory);
    match options {
        "" => hold(),
        _ => drop(responder.take()),
    }
    exposure.revoke();
    assert!(memory.wait(TIMEOUT));
    check_payload(2, memory.get().unwrap());
}

fn get_and_put(remote: &Remote, token: Token) {
    let mut memory = region(vec![0; token.len()]);
    let id = remote.get(token, 0, memory.span_mut(..).unwrap()).unwrap();
    // Nothing polls the remote, so this end's control thread does the rest.
    assert!(memory.wait(TIMEOUT));
    remote.wait_for(id, TIMEOUT).unwrap();
    check_payload(1, memory.get().unwrap());
    fill_payload(2, memory.get_mut().unwrap());
    let id = remote.put(token, 0, memory.span(..).unwrap()).unwrap();
    remote.wait_for(id, TIMEOUT).unwrap();
}

fn gets_and_puts_need_no_thread_of_the_owner_where_the_kernel_copies(fixture: &Fixture) {
    // Yama lets a process reach its children.
    let mut owner = fixture.spawn(own_memory, "").expect("serving");
    let (_caller, remote, token) = ask_for_token(fixture);
    let first = remote.get(token, 0, region(vec![0]).span_mut(..).unwrap());
    remote.wait_for(first.unwrap(), TIMEOUT).unwrap();
    owner.freeze();
    get_and_put(&remote, token);
    owner.thaw();
    owner.release();
    owner.finish();
}

fn gets_and_puts_go_through_a_ring_where_the_kernel_refuses(fixture: &Fixture) {
    let initiate: ChildMain = |fixture, _| {
        // The kernel makes the same check for this file as for `process_vm_readv`.
        let parent = std::os::unix::process::parent_id();
        assert!(std::fs::File::open(format!("/proc/{parent}/mem")).is_err());
        let (mut caller, remote, token) = ask_for_token(fixture);
        get_and_put(&remote, token);
        caller.request(b"", distant());
    };
    // From a user namespace of its own the owner is out of reach, and from a pid namespace out of sight.
    for flags in ["-Ur", "-Urpf"].into_iter().filter(|it| may_unshare(it)) {
        for options in ["", "wait=spin"] {
            let directory = tempfile::tempdir().unwrap();
            let variable = format!("VERBUS_DIR={}", directory.path().display());
            let owner = fixture.spawn_under(&["env", &variable], own_memory, options);
            let mut owner = owner.expect("serving");
            (fixture.spawn_under(&["env", &variable, "unshare", flags], initiate, "")).finish();
            options.is_empty().then(|| owner.release());
            owner.finish();
        }
    }
}

fn memory_stays_in_use_while_a_frozen_peer_could_still_write_it(fixture: &Fixture) {
    let put_for_ever: ChildMain = |fixture, _| {
        let (_caller, remote, token) = ask_for_token(fixture);
        let ones = region(vec![1; token.len()]);
        let put = || remote.wait_for(remote.put(token, 0, ones.span(..)?)?, TIMEOUT);
        put().unwrap();
        say("putting");
        while put().is_ok() {}
    };
    for is_killed in [false, true] {
        let (mut responder, mut memory) = (fixture.responder(""), region(vec![0; MIB]));
        let child = fixture.spawn(put_for_ever, "");
        let exposure = grant(&mut responder, &mut memory);
        let mut child = child.expect("putting");
        child.freeze();
        drop((exposure, responder));
        // It is free at once only if the peer was between two copies.
        let was_free = memory.get_mut().map(|bytes| bytes.fill(2)).is_some();
        if is_killed {
            child.kill();
        } else {
            child.thaw();
            child.finish();
        }
        assert!(memory.wait(TIMEOUT));
        assert!(memory.get().unwrap() == vec![1 + u8::from(was_free); MIB]);
    }
}
