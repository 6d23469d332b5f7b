//! Gets and puts: what a token allows, and what becomes of transfers and regions when things end.

use std::time::Duration;

use verbus::{Access, Context, ErrorKind, Exposure, Region, Remote, Result, Role, Token};
use verbus::{Transfer, TransferId};

use crate::allocation::assert_steady;
use crate::harness::*;

conformance! {
    unicast:
        gets_and_puts_move_exactly_their_bytes_both_ways,
        a_token_allows_only_its_peer_range_and_direction_until_it_is_revoked,
        a_batch_has_one_completion_and_starts_whole_or_not_at_all,
        a_region_outlives_its_exposures_and_they_end_with_the_connection,
        transfers_pass_the_messages_that_lie_unread_before_them,
        an_owner_that_is_away_is_served_for_and_its_death_fails_the_transfers;
    [Shm Tcp Rc]:
        transfers_allocate_nothing_in_steady_state,
        memory_that_is_revoked_mid_transfer_is_not_touched_once_free;
    [Tcp UdpHost Rc]:
        revoking_does_not_wait_for_ever_for_a_frozen_peer,
        a_server_that_does_not_read_still_holds_its_client_back_and_can_get;
    [Shm]: many_short_transfers_arrive_while_the_owner_polls;
    [Tcp]: an_idle_connection_gives_back_what_a_large_batch_took;
    host:
        a_remote_needs_one_connection,
        a_connection_refuses_transfers_and_exposures_past_its_limits;
}

type Bytes = Region<Vec<u8>>;

fn region(bytes: Vec<u8>) -> Bytes {
    Context::new().unwrap().register(bytes)
}

#[track_caller]
fn free(region: &mut Bytes) -> &mut [u8] {
    assert!(region.wait(TIMEOUT), "the region is still in use");
    region.get_mut().unwrap()
}

#[track_caller]
fn expose(remote: &Remote, region: &mut Bytes, access: Access) -> Exposure {
    (remote.expose_mut(region.span_mut(..).unwrap(), access)).unwrap()
}

fn get(remote: &Remote, token: Token, offset: usize, len: usize) -> Result<Vec<u8>> {
    let mut into = region(vec![0xee; len]);
    remote.wait_for(remote.get(token, offset, into.span_mut(..)?)?, TIMEOUT)?;
    Ok(into.into_inner().expect("a completion frees its span"))
}

fn put(remote: &Remote, token: Token, offset: usize, bytes: &[u8]) -> Result<()> {
    let from = region(bytes.to_vec());
    remote.wait_for(remote.put(token, offset, from.span(..)?)?, TIMEOUT)?;
    assert!(from.is_free(), "a completion frees its span");
    Ok(())
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.err().expect("an error");
    assert_says(&error, &[words]);
    assert_eq!(error.kind(), kind, "{error}");
}

#[track_caller]
fn assert_ended<T>(outcome: Result<T>) {
    let error = outcome.err().expect("an error");
    let is_end = matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Closed);
    assert!(is_end, "{error:?}");
}

/// A client on this thread, with both ends of its connection.
struct Ends {
    client: Remote,
    server: Remote,
    caller: Caller,
}

impl Ends {
    fn connect(fixture: &Fixture, responder: &mut Responder, options: &str) -> Self {
        let mut caller = fixture.connected_caller(options);
        let id = caller.request(b"", distant());
        let (_, reply) = responder.take();
        let (client, server) = (caller.client.remote().unwrap(), reply.remote());
        reply.send(b"").unwrap();
        caller.outcome(id).unwrap();
        Self {
            client,
            server,
            caller,
        }
    }

    /// Returns once the server has had a message that the client sends now.
    fn tell_server(&mut self, responder: &mut Responder) {
        self.caller.request(b"", distant());
        responder.take().1.send(b"").unwrap();
    }
}

fn pair(fixture: &Fixture, options: &str) -> (Responder, Ends) {
    let mut responder = fixture.responder(options);
    let ends = Ends::connect(fixture, &mut responder, options);
    (responder, ends)
}

fn gets_and_puts_move_exactly_their_bytes_both_ways(fixture: &Fixture) {
    let (responder, ends) = pair(fixture, "");
    let lens = [0, 1, 9, 4050, 70_001, fixture.scale((4 << 20) + 3, 200_003)];
    let copied = || [&responder.node, &ends.caller.node].map(|it| it.total(|it| it.bytes_copied));
    for (owner, peer) in [(&ends.client, &ends.server), (&ends.server, &ends.client)] {
        for len in lens {
            let (mut expected, written) = (payload(1, len + 10), payload(2, len));
            let mut memory = region(expected.clone());
            let exposure = expose(owner, &mut memory, Access::ReadWrite);
            let token = Token::from_bytes(&exposure.token().to_bytes()).unwrap();
            assert_eq!((token.len(), token.access()), (len + 10, Access::ReadWrite));
            let copied_before = copied();
            assert!(get(peer, token, 3, len).unwrap() == expected[3..3 + len]);
            put(peer, token, 7, &written).unwrap();
            // Software iWARP has no memory windows.
            let has_device = fixture.fabric == Fabric::Rc && !verbus_lab::is_iwarp();
            if has_device || fixture.fabric == Fabric::Tcp && len > 200_000 {
                assert_eq!(copied(), copied_before);
            }
            exposure.revoke();
            expected[7..7 + len].copy_from_slice(&written);
            assert!(*free(&mut memory) == expected, "{len} bytes");
        }
        let nothing = expose(owner, &mut region(Vec::new()), Access::ReadWrite);
        assert_eq!(get(peer, nothing.token(), 0, 0).unwrap(), b"");
    }
    let bytes = 2 * lens.iter().sum::<usize>() as u64;
    let client = ends.caller.node.own_stats(Role::Client);
    for stats in [client, responder.node.own_stats(Role::Server)] {
        assert_eq!((stats.gets, stats.puts), (7, 6));
        assert_eq!(stats.bytes_transferred, bytes);
    }
}

fn a_token_allows_only_its_peer_range_and_direction_until_it_is_revoked(fixture: &Fixture) {
    use ErrorKind::{Invalid, Refused};
    const LEN: usize = 100_000;
    let (mut responder, mut ends) = pair(fixture, "");
    let other = Ends::connect(fixture, &mut responder, "");
    let (bytes, server) = (payload(1, 3 * LEN), ends.server.clone());
    let (mut readable, mut writable) = (region(bytes.clone()), region(bytes.clone()));
    let reading = ends.client.expose(readable.span(LEN..2 * LEN).unwrap());
    let writing = (ends.client).expose_mut(writable.span_mut(LEN..2 * LEN).unwrap(), Access::Write);
    let (reading, writing) = (reading.unwrap(), writing.unwrap());
    let (read, write, zeros) = (reading.token(), writing.token(), vec![0; LEN]);

    for wrong in [&other.server, &other.client, &ends.client] {
        assert_fails(get(wrong, read, 0, LEN), Refused, "another connection");
        assert_fails(put(wrong, write, 0, &zeros), Refused, "another connection");
    }
    // The owner's word counts, and not the token's bytes.
    let widen = |token: Token| {
        let mut bytes = token.to_bytes();
        (bytes[7], bytes[20]) = (Access::ReadWrite as u8, 1);
        Token::from_bytes(&bytes).unwrap()
    };
    for (read, write) in [(read, write), (widen(read), widen(write))] {
        for (offset, len) in [(1, LEN), (LEN, 1), (LEN + 1, 0), (usize::MAX, 2)] {
            assert_fails(get(&server, read, offset, len), Invalid, "range");
            assert_fails(put(&server, write, offset, &zeros[..len]), Invalid, "range");
        }
        assert_fails(get(&server, write, 0, LEN), Refused, "direction");
        assert_fails(put(&server, read, 0, &zeros), Refused, "direction");
    }
    assert_fails(Token::from_bytes(&read.to_bytes()[1..]), Invalid, "token");
    assert!(get(&server, read, 0, LEN).unwrap() == bytes[LEN..2 * LEN]);

    reading.revoke();
    ends.tell_server(&mut responder);
    assert_fails(get(&server, read, 0, LEN), Refused, "revoked");
    drop(writing);
    assert!(*free(&mut writable) == bytes);
    assert_fails(put(&server, write, 0, &zeros), Refused, "revoked");
    assert!(*free(&mut readable) == bytes && *free(&mut writable) == bytes);
    assert!(server.is_connected() && other.server.is_connected());
    responder.node.assert_nobody_left();
}

fn a_batch_has_one_completion_and_starts_whole_or_not_at_all(fixture: &Fixture) {
    // More than wait for an answer at once, or fit a device's queue.
    const COUNT: usize = 600;
    let (
        responder,
        Ends {
            client,
            server,
            caller: _caller,
        },
    ) = pair(fixture, "");
    let bytes = payload(1, COUNT * 24);
    let (source, mut copy) = (region(bytes.clone()), region(vec![0; COUNT * 24]));
    let (mut mirrored, mut sink) = (region(vec![0; COUNT * 24]), region(vec![0; COUNT * 24]));
    let reading = server.expose(source.span(..).unwrap()).unwrap();
    let writing = expose(&server, &mut sink, Access::Write);
    let (read, write) = (reading.token(), writing.token());
    let cell = |index: usize| index * 24..index * 24 + 24;
    let transfers = (0..COUNT).flat_map(|index| {
        let into = mirrored.span_mut(cell(COUNT - 1 - index)).unwrap();
        let from = source.span(cell(index)).unwrap();
        let offset = index * 24;
        [
            Transfer::get(read, offset, into),
            Transfer::put(write, offset, from),
        ]
    });
    let mut set = responder.node.wait_set();
    set.add(&client, 7).unwrap();
    assert!(set.wait(MOMENT).is_empty());
    let ids = [client.batch(transfers), client.batch([])].map(Result::unwrap);
    assert_eq!(client.in_flight(), 2);
    let mut ended = Vec::new();
    while ended.len() < 2 {
        assert_eq!(set.wait(TIMEOUT), [7]);
        assert_eq!(client.poll(1, |id, end| ended.push((id, end))), 1);
    }
    assert!(ids.iter().all(|id| ended.contains(&(*id, Ok(())))));
    assert!(!client.wait(Duration::ZERO) && client.in_flight() == 0);
    assert_fails(
        client.wait_for(ids[0], TIMEOUT),
        ErrorKind::Invalid,
        "no such",
    );
    writing.revoke();
    assert!(*free(&mut sink) == bytes);
    assert!(mirrored.get().unwrap().rchunks(24).eq(bytes.chunks(24)));

    let mut with = |token, offset| {
        let first = Transfer::get(read, 0, copy.span_mut(..24).unwrap());
        client.batch([
            first,
            Transfer::put(token, offset, source.span(..8).unwrap()),
        ])
    };
    assert_fails(with(write, bytes.len()), ErrorKind::Invalid, "transfer 1");
    assert_eq!(client.in_flight(), 0);
    let id = with(write, 0).unwrap();
    assert_fails(client.wait_for(id, TIMEOUT), ErrorKind::Refused, "revoked");
    assert_eq!(copy.get().unwrap()[..24], bytes[..24]);
}

fn a_region_outlives_its_exposures_and_they_end_with_the_connection(fixture: &Fixture) {
    let (
        _responder,
        Ends {
            client,
            server,
            caller,
        },
    ) = pair(fixture, "");
    let (mut ours, mut theirs) = (region(payload(1, 5000)), region(vec![0; 5000]));
    let exposure = expose(&client, &mut ours, Access::ReadWrite);
    assert!(ours.get().is_none() && !ours.wait(Duration::ZERO));
    drop(ours.into_inner().expect_err("it is exposed"));
    check_payload(1, &get(&server, exposure.token(), 0, 5000).unwrap());

    let mut ours = region(vec![0; 5000]);
    let kept = [
        expose(&client, &mut ours, Access::Write),
        expose(&server, &mut theirs, Access::Write),
    ];
    drop(caller);
    assert!(!client.is_connected());
    assert_ended(put(&client, kept[1].token(), 0, b"late"));
    assert_ended(client.expose(region(vec![0]).span(..).unwrap()));
    // The server has not polled, and both exposures are still held.
    assert!(*free(&mut ours) == [0; 5000] && *free(&mut theirs) == [0; 5000]);
    assert_ended(put(&server, kept[0].token(), 0, b"late"));
    assert!(!server.is_connected());
}

fn transfers_pass_the_messages_that_lie_unread_before_them(fixture: &Fixture) {
    // Far more than a link's window or a ring holds, some of it in bulk.
    let (count, options) = (fixture.scale(400, 40), "ring=256KiB");
    let len_of = |index: u64| [20_000, 100, 30_000, 150_000][index as usize % 4];
    let _server = fixture.serve(1, options, |_| {
        move |request: verbus::Payload<'_>, reply: verbus::Reply| {
            let (token, rest) = request.bytes().split_at(Token::LEN);
            let fetched = get(
                &reply.remote(),
                Token::from_bytes(token).unwrap(),
                0,
                70_000,
            );
            check_payload(7, &fetched.unwrap());
            reply.send(rest).unwrap();
        }
    });
    let (mut caller, memory) = (
        fixture.connected_caller(options),
        region(payload(7, 70_000)),
    );
    let remote = caller.client.remote().unwrap();
    let exposure = remote.expose(memory.span(..).unwrap()).unwrap();
    let ids = Vec::from_iter((0..count).map(|index| {
        let request = [
            &exposure.token().to_bytes()[..],
            &payload(index, len_of(index)),
        ]
        .concat();
        caller.request(&request, distant())
    }));
    for (index, id) in (0..).zip(ids) {
        assert!(caller.outcome(id).unwrap() == payload(index, len_of(index)));
    }
}

fn a_server_that_does_not_read_still_holds_its_client_back_and_can_get(fixture: &Fixture) {
    // The pool has no room for the requests that come in bulk.
    let (mut responder, mut ends) = pair(fixture, "ring=256KiB&pool=1MiB");
    let exposure = expose(&ends.client, &mut region(payload(7, 99)), Access::Read);
    let len_of = |index: u64| [8000, 8000, 600_000][index as usize % 3];
    let (mut sent, mut refusals) = (0, 0);
    while refusals < 20 {
        assert!(sent < 120, "nothing holds the client back");
        match (ends.caller.client).request(&payload(sent, len_of(sent)), distant()) {
            Ok(_) => (sent, refusals) = (sent + 1, 0),
            Err(_) => refusals += 1,
        }
        responder.node.idle();
        check_payload(7, &get(&ends.server, exposure.token(), 0, 99).unwrap());
    }
    // This takes frames both ways, with a device too.
    let token = exposure.token();
    exposure.revoke();
    repeat_until("the revocation", || {
        get(&ends.server, token, 0, 99).is_err()
    });
    assert_fails(
        get(&ends.server, token, 0, 99),
        ErrorKind::Refused,
        "revoked",
    );
    for index in 0..sent {
        assert!(responder.take().0 == payload(index, len_of(index)));
    }
}

/// Exposes memory, sends the token, and stays away.
fn expose_and_hold(fixture: &Fixture, options: &str) {
    let mut caller = fixture.connected_caller(options);
    let mut memory = region(payload(1, 300_000));
    let remote = caller.client.remote().unwrap();
    let exposure = expose(&remote, &mut memory, Access::ReadWrite);
    caller.call(&exposure.token().to_bytes()).unwrap();
    say("away");
    hold();
}

fn an_owner_that_is_away_is_served_for_and_its_death_fails_the_transfers(fixture: &Fixture) {
    let mut responder = fixture.responder(fixture.short_liveness());
    let child = fixture.spawn(expose_and_hold, fixture.short_liveness());
    let (token, reply) = responder.take();
    let (token, remote) = (Token::from_bytes(&token).unwrap(), reply.remote());
    reply.send(b"").unwrap();
    responder.node.flush(TIMEOUT).unwrap();
    let mut child = child.expect("away");
    check_payload(1, &get(&remote, token, 0, token.len()).unwrap());
    put(&remote, token, 0, &payload(2, token.len())).unwrap();
    check_payload(2, &get(&remote, token, 0, token.len()).unwrap());

    let (mut into, mut from) = (region(vec![0; token.len()]), region(vec![0; token.len()]));
    let mut start = || -> Result<TransferId> {
        let get = Transfer::get(token, 0, into.span_mut(..)?);
        remote.batch([get, Transfer::put(token, 0, from.span(..)?)])
    };
    child.freeze();
    let under_way = [(); 4].map(|()| start().unwrap());
    child.kill();
    // A device needs no running owner, so some may have completed.
    for id in under_way {
        (remote.wait_for(id, TIMEOUT)).unwrap_or_else(|cause| assert_ended::<()>(Err(cause)));
    }
    assert_ended(start().and_then(|id| remote.wait_for(id, TIMEOUT)));
    free(&mut into);
    free(&mut from);
}

fn transfers_allocate_nothing_in_steady_state(fixture: &Fixture) {
    let (responder, mut ends) = pair(fixture, "");
    let (mut theirs, mut ours) = (region(vec![1; 100_000]), region(vec![2; 100_000]));
    let exposure = expose(&ends.server, &mut theirs, Access::ReadWrite);
    let (client, token) = (&mut ends.caller.client, exposure.token());
    assert_steady([&responder.node, &ends.caller.node], || {
        let remote = client.remote().unwrap();
        for len in [0, 64, 100_000] {
            let id = remote.get(token, 0, ours.span_mut(..len).unwrap());
            remote.wait_for(id.unwrap(), TIMEOUT).unwrap();
            let puts = (0..4).map(|_| Transfer::put(token, 0, ours.span(..len).unwrap()));
            (remote.wait_for(remote.batch(puts).unwrap(), TIMEOUT)).unwrap();
        }
    });
}

/// A batch then goes partly by the device, and partly through the ring.
fn many_short_transfers_arrive_while_the_owner_polls(fixture: &Fixture) {
    const COUNT: usize = 600;
    let _owner = fixture.serve(1, "wait=spin", |_| {
        let (mut memory, mut exposures) = (region(vec![0; COUNT * 24]), Vec::new());
        move |_: verbus::Payload<'_>, reply: verbus::Reply| {
            exposures.push(expose(&reply.remote(), &mut memory, Access::ReadWrite));
            reply.send(&exposures[0].token().to_bytes()).unwrap();
        }
    });
    let mut caller = fixture.connected_caller("");
    let token = Token::from_bytes(&caller.call(b"").unwrap()).unwrap();
    let (remote, mut back) = (caller.client.remote().unwrap(), region(vec![0; COUNT * 24]));
    let cells = || (0..COUNT).map(|index| index * 24..index * 24 + 24);
    for round in 0..50 {
        let sent = region(payload(round, COUNT * 24));
        let puts = cells().map(|it| Transfer::put(token, it.start, sent.span(it).unwrap()));
        (remote.wait_for(remote.batch(puts).unwrap(), TIMEOUT)).unwrap();
        let gets = cells().map(|it| Transfer::get(token, it.start, back.span_mut(it).unwrap()));
        (remote.wait_for(remote.batch(gets).unwrap(), TIMEOUT)).unwrap();
        assert!(free(&mut back) == sent.get().unwrap(), "round {round}");
    }
}

fn an_idle_connection_gives_back_what_a_large_batch_took(fixture: &Fixture) {
    fixture.alone(|fixture, _| {
        let (responder, ends) = pair(fixture, "");
        let exposure = expose(&ends.server, &mut region(vec![0; 8]), Access::Write);
        let (token, from) = (exposure.token(), region(vec![1; 8]));
        put(&ends.client, token, 0, b"first").unwrap();
        let before = heap_bytes();
        let puts = (0..5000).map(|_| Transfer::put(token, 0, from.span(..).unwrap()));
        let id = ends.client.batch(puts).unwrap();
        ends.client.wait_for(id, TIMEOUT).unwrap();
        drop(from);
        assert!(heap_bytes() > before + (500 << 10));
        repeat_until("the queues to shrink", || {
            responder.node.idle();
            heap_bytes() < before + (16 << 10)
        });
    });
}

fn memory_that_is_revoked_mid_transfer_is_not_touched_once_free(fixture: &Fixture) {
    let len = fixture.scale(9 << 20, 300_000);
    let (mut responder, mut ends) = pair(fixture, "");
    let (mut memory, ones) = (region(vec![0; len]), region(vec![1; len]));
    let mut into = region(vec![0; len]);
    for polls in [0, 1, 5] {
        let exposure = expose(&ends.client, &mut memory, Access::ReadWrite);
        ends.tell_server(&mut responder);
        let ids = [
            (ends.server).put(exposure.token(), 0, ones.span(..).unwrap()),
            (ends.server).get(exposure.token(), 0, into.span_mut(..).unwrap()),
        ];
        (0..polls).for_each(|_| _ = ends.client.poll(0, |_, _| {}));
        exposure.revoke();
        let is_whole = *free(&mut memory) == *ones.get().unwrap();
        free(&mut memory).fill(2);
        let [put, get] = ids.map(|id| ends.server.wait_for(id.unwrap(), TIMEOUT));
        assert!(put.is_err() || is_whole);
        for failure in [put, get].into_iter().filter(Result::is_err) {
            assert_fails(failure, ErrorKind::Refused, "revoked");
        }
        assert!(*free(&mut memory) == vec![2; len] && !free(&mut into).contains(&2));
        free(&mut memory).fill(0);
    }
}

fn revoking_does_not_wait_for_ever_for_a_frozen_peer(fixture: &Fixture) {
    let start_getting: ChildMain = |fixture, options| {
        let mut caller = fixture.connected_caller(options);
        let token = Token::from_bytes(&caller.call(b"").unwrap()).unwrap();
        let (remote, mut into) = (
            caller.client.remote().unwrap(),
            region(vec![0; token.len()]),
        );
        let gets = (0..16).map(|_| Transfer::get(token, 0, into.span_mut(..).unwrap()));
        remote.batch(gets).unwrap();
        say("getting");
        hold();
    };
    let options = fixture.scale("liveness=1s", "liveness=2s");
    let mut responder = fixture.responder(options);
    let child = fixture.spawn(start_getting, &format!("{options}&driver=off"));
    let (reply, mut memory) = (
        responder.take().1,
        region(vec![0; fixture.scale(8 << 20, 9999)]),
    );
    let exposure = expose(&reply.remote(), &mut memory, Access::Read);
    reply.send(&exposure.token().to_bytes()).unwrap();
    let child = child.expect("getting");
    child.freeze();
    (0..10).for_each(|_| responder.node.idle());
    exposure.revoke();
    free(&mut memory);
    if fixture.fabric == Fabric::Tcp {
        responder.await_no_clients();
        assert_says(&responder.node.take_departure().1.unwrap(), &["stalled"]);
    }
}

fn a_remote_needs_one_connection(fixture: &Fixture) {
    let mut caller = fixture.caller("");
    assert_fails(caller.client.remote(), ErrorKind::Closed, "wait_for_server");
    let _server = fixture.serve(2, "", |_| {
        |request: verbus::Payload<'_>, reply: verbus::Reply| {
            let token = Token::from_bytes(request.bytes()).unwrap();
            match get(&reply.remote(), token, 0, token.len()) {
                Ok(bytes) => reply.send(&bytes).unwrap(),
                Err(cause) => reply.fail(&cause.to_string()),
            }
        }
    });
    caller.client.wait_for_server(TIMEOUT).unwrap();
    assert_fails(caller.client.remote(), ErrorKind::Invalid, "set_key");
    let remote = caller.client.set_key(Some(1)).remote().unwrap();
    let exposure = expose(&remote, &mut region(b"lane 1".into()), Access::Read);
    let token = exposure.token().to_bytes();
    assert_eq!(caller.call(&token).unwrap(), b"lane 1");
    caller.client.set_key(Some(0));
    assert_says(&failed(caller.call(&token)), &["another connection"]);
}

fn a_connection_refuses_transfers_and_exposures_past_its_limits(fixture: &Fixture) {
    let (_responder, ends) = pair(fixture, "");
    let (memory, client) = (region(vec![0; 8]), &ends.client);
    let expose = || ends.server.expose(memory.span(..).unwrap());
    let mut exposures = Vec::from_iter((0..16_384).map(|_| expose().unwrap()));
    assert_fails(expose(), ErrorKind::Exhausted, "16384");
    exposures.pop();
    repeat_until("room for an exposure", || {
        client.wait(MOMENT);
        expose().is_ok()
    });

    let (token, mut into) = (exposures[0].token(), region(vec![0; 8]));
    let endless = std::iter::repeat_with(|| Transfer::get(token, 0, into.span_mut(..).unwrap()));
    assert_fails(client.batch(endless), ErrorKind::TooLarge, "split");
    assert!(into.is_free());
    (0..65_536).for_each(|_| _ = client.batch([]).unwrap());
    assert_fails(get(client, token, 0, 8), ErrorKind::Exhausted, "poll");
    assert_eq!(client.poll(1, |_, end| end.unwrap()), 1);
    assert_eq!(get(client, token, 0, 8).unwrap(), [0; 8]);
}
