//! A get, a list or a watch of what a coordinator holds.

use std::time::Duration;

use http::{Response, StatusCode};
use tokio_util::sync::CancellationToken;

use crate::{
    api::{
        Accept, Filter, Scope, Shape, Status, Target, Verb,
        response::{self, Body},
    },
    cache::serve::{CollectionRead, FEED_PARAMETER, WatchLife},
    collection::Collection,
};

const WATCH_TIMEOUT: Duration = Duration::from_secs(1800);

/// A watch ends with either token.
pub fn read(
    collection: &Collection,
    target: &Target,
    accept: &Accept,
    stopping: CancellationToken,
    recheck: CancellationToken,
) -> Result<Response<Body>, Status> {
    let format = collection.format().ok_or_else(|| Status::unavailable("the coordinator has no data yet"))?;
    let form = collection.negotiate(&Filter::default(), accept).ok_or_else(Status::not_acceptable)?;
    if target.verb == Verb::Get {
        let object = collection.get(&target.key()).ok_or_else(|| Status::not_found(&target.resource, &target.name))?;
        return Ok(response::whole(StatusCode::OK, form.encoding().media_type(), form.present(&format, &object)?));
    }
    let filter = Scope::all(target.resource.clone()).narrow_to(&target.scope()?, Shape::Whole);
    let filter = filter.ok_or_else(|| Status::bad_request("the coordinator cannot evaluate this field selector"))?;
    let (mut options, is_feed) = (target.read_options()?, target.parameter(FEED_PARAMETER).is_some());
    if target.verb == Verb::Watch {
        let life = WatchLife {
            default_timeout: WATCH_TIMEOUT,
            stopping,
            recheck,
            invalidated_up_to: 0,
            is_feed,
            feed_guard: None,
            missed: None,
        };
        return CollectionRead { collection, filter, form, options: &options, client_view: None, account: None }
            .watch(life);
    }
    // Pages would expire under churn, and the site's network needs none.
    options.limit = None;
    CollectionRead { collection, filter, form, options: &options, client_view: None, account: None }.list()
}
