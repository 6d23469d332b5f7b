//! Finding out whether a device can bind memory windows. A bind that fails ends its connection,
//! so the first is tried on a QP of its own.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_mempool::user::Owner;

use crate::sys::{self, ibv_qp_attr_mask as mask, ibv_qp_state as state};
use crate::{
    CompletionBatch, Cq, Pd, Qp, QpCapacity, QpConfig, QpKind, Registered, Result, Rights,
    SendQueue, Status, Window,
};

/// Binding takes microseconds on an adapter.
const TIMEOUT: Duration = Duration::from_secs(2);

impl Window {
    /// Makes one for the connected QP `qp` of `pd`, if its device can bind it.
    pub fn for_qp(pd: &Arc<Pd>, qp: &Qp) -> io::Result<Self> {
        let window = Self::new(pd)?;
        // If the trial cannot be set up, nothing speaks against the windows.
        let trial = || try_binding(pd, qp).ok().flatten();
        match pd.device().bind_fault.get_or_init(trial) {
            Some(fault) => Err(io::Error::new(io::ErrorKind::Unsupported, fault.clone())),
            None => Ok(window),
        }
    }
}

/// Binds a window and invalidates it. Returns what went wrong, or fails if it could not try.
fn try_binding(pd: &Arc<Pd>, like: &Qp) -> io::Result<Option<String>> {
    let cq = Cq::new(pd.device(), 4)?;
    let mut sends = SendQueue::new(ready_qp(pd, &cq, like)?);
    let span = Owner::from(vec![0]).span(0..1).expect("nothing writes it");
    let binding = Window::new(pd)?.on(Registered::new(pd, &span)?, Rights::READ);
    let key = binding.remote().key;
    sends.open_window(binding);
    sends.close_window(key);
    if let Err(error) = sends.flush() {
        return Ok(Some(format!("binding one is refused: {error}")));
    }
    let (deadline, mut batch) = (Instant::now() + TIMEOUT, CompletionBatch::default());
    while sends.outstanding() > 0 {
        if Instant::now() > deadline {
            return Ok(Some(format!("binding one takes over {TIMEOUT:?}")));
        }
        for completion in cq.poll(&mut batch)? {
            sends.complete(completion, |_, _| ());
            if completion.status() != Status::SUCCESS {
                return Ok(Some(format!("binding one fails: {}", completion.status())));
            }
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    Ok(None)
}

/// A QP that is ready to send, on the path of `like`. It is connected to itself, and sends nothing.
fn ready_qp(pd: &Arc<Pd>, cq: &Arc<Cq>, like: &Qp) -> Result<Arc<Qp>> {
    let qp = Qp::unconnected(&QpConfig {
        kind: QpKind::Rc,
        pd: Arc::clone(pd),
        cq: Arc::clone(cq),
        srq: None,
        capacity: QpCapacity {
            sends: 2,
            receives: 1,
            inline: 0,
        },
    })?;
    let init = mask::IBV_QP_PORT | mask::IBV_QP_PKEY_INDEX | mask::IBV_QP_ACCESS_FLAGS;
    let path = mask::IBV_QP_AV | mask::IBV_QP_PATH_MTU;
    let receive = mask::IBV_QP_DEST_QPN
        | mask::IBV_QP_RQ_PSN
        | mask::IBV_QP_MAX_DEST_RD_ATOMIC
        | mask::IBV_QP_MIN_RNR_TIMER;
    let send = mask::IBV_QP_SQ_PSN
        | mask::IBV_QP_TIMEOUT
        | mask::IBV_QP_RETRY_CNT
        | mask::IBV_QP_RNR_RETRY
        | mask::IBV_QP_MAX_QP_RD_ATOMIC;
    let model = like.query(init | path)?;
    let steps = [
        (state::IBV_QPS_INIT, init),
        (state::IBV_QPS_RTR, path | receive),
        (state::IBV_QPS_RTS, send),
    ];
    for (to, which) in steps {
        qp.modify(mask::IBV_QP_STATE | which, |it: &mut sys::ibv_qp_attr| {
            (it.qp_state, it.dest_qp_num, it.timeout) = (to, qp.number(), 14);
            (it.port_num, it.pkey_index) = (model.port_num, model.pkey_index);
            (it.ah_attr, it.path_mtu) = (model.ah_attr, model.path_mtu);
        })?;
    }
    Ok(qp)
}
