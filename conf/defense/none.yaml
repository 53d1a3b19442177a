# No defence, in either study.
{}
