//! Two machines on a simulated link, whose device fails the test if it would refuse a transfer.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use fastrand::Rng;
use verbus_mempool::user::{Owner, Span};
use verbus_proto::access::Op;

use super::*;
use crate::error::ErrorKind;
use crate::stats::Counters;

const LEN: usize = 1000;
const TIMEOUT: Duration = Duration::from_secs(1);

enum Sent {
    Message(Vec<u8>),
    Offer(Vec<u8>, Span),
}

/// One end's link. Everything on it is slow, and is often refused.
struct Link {
    rng: Rng,
    has_device: bool,
    sent: VecDeque<Sent>,
    landing: VecDeque<(Span, Option<Span>)>,
    windows: HashMap<u64, (Span, Access)>,
    on_device: VecDeque<(u32, Direction, Span, DeviceKey)>,
}

impl Channel for Link {
    fn send(&mut self, _: usize, _: usize, pack: &mut dyn FnMut(&mut [u8]) -> usize) -> bool {
        let mut message = vec![0; self.rng.usize(128..400)];
        let has_room = self.rng.bool();
        if has_room {
            let len = pack(&mut message);
            self.sent.push_back(Sent::Message(message[..len].into()));
        }
        has_room
    }

    fn can_offer(&mut self, body: &Span) -> bool {
        body.len() > 0 && self.rng.u8(..4) == 0
    }

    fn offer(&mut self, head: &[u8], body: &Span) -> bool {
        self.sent.push_back(Sent::Offer(head.into(), body.clone()));
        true
    }

    fn has_device(&mut self) -> bool {
        self.has_device
    }

    fn expose(&mut self, span: &Span, access: Access) -> Option<DeviceKey> {
        let key = Some(self.rng.u64(..)).filter(|key| key % 8 != 0)?;
        self.windows.insert(key, (span.clone(), access));
        Some(DeviceKey { address: 0, key })
    }

    fn revoke(&mut self, key: DeviceKey, _: Span, _: bool) {
        self.windows.remove(&key.key).expect("it is revoked once");
    }

    fn start(&mut self, id: u32, direction: Direction, local: &Span, remote: DeviceKey) -> Started {
        match self.rng.u8(..8) {
            0 => Started::Busy,
            1 => Started::Unable,
            _ => {
                (self.on_device).push_back((id, direction, local.clone(), remote));
                Started::Pending
            }
        }
    }
}

struct End {
    machine: Machine,
    link: Link,
}

fn copy(from: &Span, to: &Span) {
    let mut bytes = vec![0; to.len()];
    from.read(0, &mut bytes);
    to.write(0, &bytes);
}

impl End {
    fn pair(seed: u64, has_device: bool) -> [Self; 2] {
        let counters = Counters::new().unwrap();
        [seed, !seed].map(|seed| Self {
            machine: Machine::new(counters.row(), TIMEOUT),
            link: Link {
                rng: Rng::with_seed(seed),
                has_device,
                sent: VecDeque::new(),
                landing: VecDeque::new(),
                windows: HashMap::new(),
                on_device: VecDeque::new(),
            },
        })
    }

    fn expose(&mut self, memory: &mut Owner) -> Token {
        let span = memory.span_mut(0..LEN).unwrap();
        (self.machine.expose(span, Access::ReadWrite, &mut self.link)).unwrap()
    }

    /// Does one thing that may be due, at random.
    fn step(&mut self, peer: &mut Self) {
        let Self { machine, link } = self;
        match link.rng.u8(..4) {
            0 => _ = machine.pump(link),
            1 => match peer.link.sent.pop_front() {
                Some(Sent::Message(message)) => machine.receive(&message, link).unwrap(),
                Some(Sent::Offer(head, body)) => {
                    let into = machine.offered(&head, body.len()).unwrap();
                    link.landing.push_back((body, into));
                }
                None => {}
            },
            2 => {
                if let Some((body, into)) = link.landing.pop_front() {
                    into.inspect(|into| copy(&body, into));
                    drop(body);
                    machine.landed();
                }
            }
            _ => {
                if let Some((id, direction, local, remote)) = link.on_device.pop_front() {
                    let (window, access) = &peer.link.windows[&remote.key];
                    assert_ne!(*access as u8 & direction as u8, 0);
                    let start = remote.address as usize;
                    let theirs = window.slice(start..start + local.len());
                    match direction {
                        Direction::Get => copy(&theirs, &local),
                        Direction::Put => copy(&local, &theirs),
                    }
                    drop(local);
                    machine.device_done(id, Ok(()));
                }
            }
        }
    }
}

#[test]
fn a_revocation_at_any_moment_never_makes_the_device_refuse_or_a_transfer_lie() {
    let mut outcomes = [0; 2];
    for seed in 0..300 {
        let (mut rng, [mut owner, mut peer]) =
            (Rng::with_seed(seed), End::pair(seed, seed % 3 > 0));
        let (theirs, ours) = (vec![1_u8; LEN], vec![2_u8; LEN]);
        let (mut exposed, mut local) = (Owner::from(theirs), Owner::from(ours));
        let token = owner.expose(&mut exposed);
        let (mut started, revoke_at) = (HashMap::new(), rng.usize(..100));
        for step in 0.. {
            assert!(step < 10_000, "seed {seed} is stuck");
            if step % 20 == 0 && step < 100 {
                let direction = rng.choice([Direction::Get, Direction::Put]).unwrap();
                let range = step * 10..step * 10 + rng.usize(..=200);
                let transfer = Transfer {
                    direction,
                    token,
                    offset: range.start as u64,
                    local: local.span_mut(range.clone()).unwrap(),
                };
                let id = peer.machine.start([transfer].into_iter()).unwrap();
                started.insert(id, (direction, range, exposed.is_free()));
            }
            if step == revoke_at {
                owner.machine.revoke(token, Instant::now());
            }
            owner.step(&mut peer);
            peer.step(&mut owner);
            let is_under_way = |id: &u64| peer.machine.is_under_way(*id);
            if step >= 100 && exposed.is_free() && !started.keys().any(is_under_way) {
                break;
            }
        }
        while let Some((id, outcome)) = peer.machine.next_completion() {
            let (direction, range, was_too_late) = started.remove(&id).unwrap();
            outcomes[usize::from(outcome.is_ok())] += 1;
            let (memory, byte) = match direction {
                Direction::Get => (&local, 1),
                Direction::Put => (&exposed, 2),
            };
            match outcome {
                Ok(()) => {
                    assert!(!was_too_late || range.is_empty(), "seed {seed}");
                    assert!(memory.get().unwrap()[range].iter().all(|it| *it == byte));
                }
                Err(cause) => assert!(cause.to_string().contains("revoked"), "{cause}"),
            }
        }
        assert!(started.is_empty() && local.is_free());
    }
    assert!(outcomes.iter().all(|count| *count > 200), "{outcomes:?}");
}

#[test]
fn a_silent_peer_loses_its_key_at_the_deadline_and_its_link_only_if_that_holds_the_memory() {
    for is_lent in [false, true] {
        let ([mut owner, _], mut memory) = (End::pair(1, true), Owner::from(vec![0_u8; LEN]));
        let (token, now) = (owner.expose(&mut memory), Instant::now());
        let End { machine, link } = &mut owner;
        let put = Op::Put {
            id: 0,
            key: token.key,
            offset: 0,
            left: 8,
        };
        let landing = is_lent.then(|| machine.offered(&put.encode(0), 8).unwrap());
        machine.revoke(token, now);
        let (key, nonce) = (token.key, 0);
        (machine.receive(&Op::Revoked { key, nonce }.encode(0), link)).unwrap();
        assert_eq!(machine.deadline(), Some(now + TIMEOUT));
        machine.expire(now + TIMEOUT / 2, link).unwrap();
        assert_eq!(link.windows.len(), 1, "a guess is no answer");
        let outcome = machine.expire(now + TIMEOUT, link).map_err(|it| it.kind());
        assert_eq!(outcome.err(), is_lent.then_some(ErrorKind::PeerLost));
        drop(landing);
        assert!(memory.is_free() && machine.deadline().is_none());
    }
}

#[test]
fn a_peer_that_asks_without_reading_is_cut_off() {
    let mut memory = Owner::from(vec![0_u8; LEN]);
    type Nth = fn(Token, u64) -> Op;
    let floods: [(Nth, u64); 3] = [
        (|_, id| Op::Ask { id, key: 0 }, 100_000),
        (|token, key| Op::Grant(Token { key, ..token }, None), 16_385),
        (
            |Token { key, len, .. }, id| Op::Get {
                id,
                key,
                offset: 0,
                len,
            },
            513,
        ),
    ];
    for (op, bound) in floods {
        let [mut owner, _] = End::pair(1, false);
        let token = owner.expose(&mut memory);
        let mut take = |index| (owner.machine).receive(&op(token, index).encode(0), &mut NoChannel);
        assert!((0..bound).any(|index| take(index).is_err()));
    }
}
