//! libmlx4 and libmlx5 accept every queue and every kind of work request that verbus makes.

use std::sync::Arc;

use verbus_mempool::user::Owner;
use verbus_providers::{
    Connection, Datagrams, Model, create_qp, create_xrc_target, with_locked_memory,
};
use verbus_verbs::{
    Attachment, CompletionBatch, ConnectedPeer, Cq, DATAGRAM_MAX, Pd, Qp, QpCapacity, QpConfig,
    QpKind, Registered, Remote, Rights, SendQueue, Srq, Window, inline_max,
};

/// The defaults, and each size at both ends of its range.
const CONNECTED: [&str; 4] = [
    "",
    "sends=2&receives=64&frame=1KiB&inline=0",
    "sends=1024&receives=65536&frame=1KiB&inline=1024",
    "frame=64KiB&receives=64&relaxed=on&vector=4095",
];
const DATAGRAM: [&str; 3] = ["", "receives=64&inline=0", "receives=65536&inline=1024"];

/// Runs `test` on both models with each address, and the default one under two memory limits too.
fn on_each(scheme: &str, options: &[&str], test: impl Fn(Model, &str)) {
    on_each_under(&[8 << 20, 64 << 20], scheme, options, test);
}

fn on_each_under(limits: &[u64], scheme: &str, options: &[&str], test: impl Fn(Model, &str)) {
    let cases = options.iter().map(|options| (None, *options));
    for (limit, options) in cases.chain(limits.iter().map(|limit| (Some(*limit), ""))) {
        for model in Model::ALL {
            let address = format!("{scheme}://192.0.2.1:1?{options}");
            println!("{model}, {address}, locked memory {limit:?}");
            with_locked_memory(limit, || test(model, &address));
        }
    }
}

/// Stages one request.
type Kind = (&'static str, fn(&mut Connection));

const SENDS: [Kind; 5] = [
    ("the shortest inline send", |it| {
        let to = it.remote_srq();
        it.sends.send_inline(&[1], &to).unwrap();
    }),
    ("the longest inline send", |it| {
        let (bytes, to) = (
            vec![1; it.sends.qp().capacity().inline as usize],
            it.remote_srq(),
        );
        it.sends.send_inline(&bytes, &to).unwrap();
    }),
    ("a short send from a buffer", |it| {
        let (buffer, to) = (it.buffer(), it.remote_srq());
        it.sends.send(buffer, 1, &to);
    }),
    ("a whole frame", |it| {
        let (buffer, to) = (it.buffer(), it.remote_srq());
        it.sends.send(buffer, it.queues.receive_len as usize, &to);
    }),
    ("a probe", |it| {
        let to = it.remote_srq();
        it.sends.probe(&to);
    }),
];

const RC_ONLY: [Kind; 2] = [
    ("the fast path's inline send", |it| {
        let bytes = vec![1; it.sends.qp().capacity().inline as usize];
        it.sends.flush().unwrap();
        assert!(it.sends.post_inline(&bytes));
    }),
    ("an RDMA READ", |it| {
        let (buffer, from) = (
            it.buffer(),
            Remote {
                address: 4096,
                key: 1,
            },
        );
        it.sends.read(buffer, 1024, from, &ConnectedPeer);
    }),
];

/// Fills a new QP's send queue with each kind alone, and then with all in turn.
fn fill_with_each(connection: &mut Connection, kinds: &[Kind]) {
    for kinds in kinds.chunks(1).chain([kinds]) {
        connection.sends = SendQueue::new(create_qp(&connection.config, None).unwrap());
        let room = connection.sends.room() as usize;
        assert!(room >= 2);
        (kinds.iter().cycle().take(room)).for_each(|(_, stage)| stage(connection));
        let names: Vec<_> = kinds.iter().map(|(name, _)| name).collect();
        assert_eq!(connection.sends.flush(), Ok(()), "{names:?}");
    }
}

fn polls_and_arms(cq: &Cq) {
    assert!(cq.poll(&mut CompletionBatch::default()).unwrap().is_empty());
    cq.arm().unwrap();
    assert!(!cq.take_notification());
}

#[test]
fn the_code_under_test_is_the_installed_providers() {
    for model in Model::ALL {
        let library = model.library();
        assert!(library.starts_with(&format!("lib{model}.so")), "{library}");
    }
}

#[test]
fn rc_queues_take_every_kind_of_request() {
    on_each("rdma", &CONNECTED, |model, address| {
        let mut connection = Connection::open(model, address);
        fill_with_each(&mut connection, &[&SENDS[..], &RC_ONLY].concat());
        polls_and_arms(&connection.queues.cq);
        connection.sends.qp().shorten_rnr_wait().unwrap();
        connection.sends.qp().fail().unwrap();
    });
}

#[test]
fn rc_queues_take_windows_and_transfers_of_spans() {
    // Under a limit, what other tests have registered meanwhile would count too.
    on_each_under(&[], "rdma", &CONNECTED, |model, address| {
        let mut connection = Connection::open(model, address);
        let (pd, sends) = (&connection.queues.pd, &mut connection.sends);
        let span = Owner::from(vec![0; 8192]).span_mut(1..8192).unwrap();
        let memory = || Registered::new(pd, &span).unwrap();
        let (reads, writes) = (true, true);
        while sends.room() >= 5 {
            let binding = (Window::new(pd).unwrap()).on(memory(), Rights { reads, writes });
            let remote = binding.remote();
            sends.open_window(binding);
            sends.send_inline(&[1; 24], &ConnectedPeer).unwrap();
            sends.read_span(memory(), remote);
            sends.write_span(memory(), remote);
            sends.close_window(remote.key);
        }
        assert!(sends.position() >= 3);
        sends.flush().unwrap();
    });
}

/// Nothing completes here, so a trial whose requests are accepted times out.
#[test]
fn the_trial_of_a_window_is_accepted() {
    let try_on = |model: Model| {
        let pd = Pd::new(model.device()).unwrap();
        let config = QpConfig {
            kind: QpKind::Rc,
            cq: Cq::new(model.device(), 2).unwrap(),
            pd: Arc::clone(&pd),
            srq: None,
            capacity: QpCapacity {
                sends: 1,
                receives: 1,
                inline: 0,
            },
        };
        let trial = Window::for_qp(&pd, &create_qp(&config, None).unwrap());
        let error = trial.err().unwrap();
        assert!(error.to_string().contains("takes over"), "{model}: {error}");
    };
    std::thread::scope(|scope| {
        for model in Model::ALL {
            scope.spawn(move || try_on(model));
        }
    });
}

#[test]
fn the_default_sizes_are_those_for_fdr_and_edr() {
    with_locked_memory(None, || {
        // The bytes that each link carries in 10 µs.
        for (model, in_flight) in [(Model::Mlx4, 68_000), (Model::Mlx5, 125_000)] {
            let Connection { sends, queues, .. } = Connection::open(model, "rdma://192.0.2.1:1");
            assert!(
                sends.room() * queues.receive_len >= 2 * in_flight,
                "{model}"
            );
        }
    });
}

#[test]
fn xrc_queues_take_every_kind_of_request() {
    on_each("rdma+xrc", &CONNECTED, |model, address| {
        let mut connection = Connection::open(model, address);
        assert_ne!(connection.remote_srq().0, 0);
        fill_with_each(&mut connection, &SENDS);
        polls_and_arms(&connection.queues.cq);
        let target = create_xrc_target(model.device(), &connection.queues).unwrap();
        target.shorten_rnr_wait().unwrap();
        target.fail().unwrap();
    });
}

#[test]
fn ud_queues_take_every_kind_of_request() {
    on_each("rdma+ud", &DATAGRAM, |model, address| {
        let mut queue = Datagrams::open(model, address);
        let inline = queue.sends.qp().capacity().inline as usize;
        let destinations = [queue.remote(false), queue.remote(true)];
        for to in destinations
            .iter()
            .cycle()
            .take(queue.sends.room() as usize / 4)
        {
            let [short, inlined, long] = [(); 3].map(|()| queue.buffer());
            queue.sends.send_inline(&[], to).unwrap();
            queue.sends.send(short, 1, to);
            queue.sends.send_as_inline(inlined, inline, to);
            queue.sends.send(long, DATAGRAM_MAX, to);
        }
        assert!(queue.sends.room() < 4);
        queue.sends.flush().unwrap();
        Attachment::new(queue.sends.qp(), Datagrams::path(true)).unwrap();
    });
}

#[test]
fn the_default_inline_size_is_granted_and_a_larger_one_steps_down() {
    with_locked_memory(None, || {
        for model in Model::ALL {
            let open = |options| Connection::open(model, &format!("rdma://192.0.2.1:1?{options}"));
            let default = open("");
            assert_eq!(default.sends.qp().capacity(), default.config.capacity);
            let granted = open("inline=1024").sends.qp().capacity().inline;
            assert!((512..1024).contains(&granted), "{model}: {granted}");
            assert_eq!(inline_max(model.device()), Ok(granted));
        }
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn every_call_is_counted_and_a_longer_inline_send_costs_more() {
    let output = std::process::Command::new(env!("CARGO_BIN_EXE_verbus-providers")).output();
    let table = String::from_utf8(output.unwrap().stdout).unwrap();
    let cells = |row: &str| {
        row.split('|')
            .filter_map(|it| it.trim().parse().ok())
            .collect()
    };
    let rows: Vec<Vec<u32>> = table.lines().skip(2).map(cells).collect();
    assert_eq!(rows.concat().len(), 2 * 10, "{table}");
    assert!(
        rows.concat().iter().all(|it| (10..2000).contains(it)),
        "{table}"
    );
    assert!(
        (0..2).all(|model| rows[0][model] < rows[1][model]),
        "{table}"
    );
}

/// Without this, the other tests could pass because nothing here ever refuses.
#[test]
fn what_an_adapter_cannot_hold_is_refused() {
    with_locked_memory(None, || {
        for model in Model::ALL {
            let mut connection = Connection::open(model, "rdma://192.0.2.1:1");
            let (device, limits) = (model.device(), model.device().limits());
            assert!(Cq::new(device, limits.cq_depth * 2).is_err());
            assert!(Srq::new(&connection.queues.pd, limits.srq_depth + 2).is_err());
            let mut config = connection.config.clone();
            config.capacity.sends = limits.qp_depth + 1;
            assert!(create_qp(&config, None).is_err());
            assert!(
                connection
                    .sends
                    .send_inline(&[1; 1024], &ConnectedPeer)
                    .is_err()
            );

            // A second owner that believes in a deeper queue than the provider made.
            let qp = create_qp(&connection.config, None).unwrap();
            let sends = qp.capacity().sends * 4;
            let capacity = QpCapacity {
                sends,
                ..qp.capacity()
            };
            // SAFETY: `qp` is forgotten, and the configuration has its parents.
            let qp = unsafe {
                let raw = std::ptr::NonNull::new(qp.as_raw()).unwrap();
                std::mem::forget(qp);
                Qp::from_raw(raw, capacity, connection.config.clone())
            };
            let mut queue = SendQueue::new(qp);
            (0..sends).for_each(|_| queue.probe(&ConnectedPeer));
            assert_eq!(queue.flush().map_err(|it| it.errno), Err(libc::ENOMEM));
        }
    });
}
