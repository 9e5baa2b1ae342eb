from baton.cli import main
from cluster_api.exits import end_with_parent_if_asked

end_with_parent_if_asked()
main()
